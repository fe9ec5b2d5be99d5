"""Turns prepared models into the members of a pool."""

import math

from luce.conf.schema.hardware import Backend
from luce.engine.ipc.process import EngineProcess
from luce.engine.startup.loading import Prepared, device_at, usable_bytes
from luce.pipeline import load_engine, plan_memory
from luce.serve.chat.conversation import Json
from luce.serve.http.admission import Service
from luce.serve.model import Model
from luce.serve.pool.served import ServedModel


def served_model(model: Model, prepared: Prepared, props: Json) -> ServedModel:
    """Call this before any engine is loaded. Raises LuceError if the model does not fit its device even alone."""
    config, backend = prepared.config, prepared.config.hardware.backend
    free_bytes = usable_bytes(config, device_at(config.hardware, prepared.device))
    plan = plan_memory(prepared.build.manifest, config, free_bytes)
    plan.require_fit()
    engine = EngineProcess(prepared, load_engine, save_seconds=math.inf)  # the pool sets the timeout
    device = "cpu" if backend is Backend.cpu else f"{backend}:{prepared.device}"
    return ServedModel(Service(model, engine, config.serve), props, engine.run, plan, device, prepared.identity)
