"""Turns prepared models into the members of a pool."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from luce.conf.schema.hardware import Backend
from luce.engine.ipc.launcher import Launcher
from luce.engine.ipc.process import EngineProcess
from luce.engine.startup.images import plan_with_encoder
from luce.engine.startup.loading import Prepared, device_at, usable_bytes
from luce.engine.startup.memory import MemoryPlan
from luce.pipeline import find_optimizations, load_engine, plan_memory
from luce.serve.chat.conversation import Json
from luce.serve.http.admission import Service
from luce.serve.model import Model
from luce.serve.pool.pool import ModelPool
from luce.serve.pool.served import ServedModel


class ModelToServe(NamedTuple):
    model: Model
    prepared: Prepared
    props: Json
    plan: MemoryPlan  # see `plan_alone`


def open_pool(models: Sequence[ModelToServe]) -> ModelPool:
    """No engine starts before `ModelPool.start`."""
    launcher = Launcher(preload=find_optimizations)
    return ModelPool([_served_model(*each, launcher) for each in models], launcher)


def plan_alone(prepared: Prepared) -> MemoryPlan:
    """Call this before any engine is loaded. Raises LuceError if the model does not fit its device even alone."""
    config = prepared.config
    free_bytes = usable_bytes(config, device_at(config.hardware, prepared.device))
    plan = plan_memory(prepared.build.manifest, config, free_bytes)
    plan.require_fit()
    return plan_with_encoder(prepared, plan)


def _served_model(model: Model, prepared: Prepared, props: Json, plan: MemoryPlan, launcher: Launcher) -> ServedModel:
    config, backend = prepared.config, prepared.config.hardware.backend
    # The pool times the saving of the prefix cache out, since an unload may take longer than a shutdown.
    engine = EngineProcess(prepared, load_engine, save_seconds=math.inf, launcher=launcher)
    device = "cpu" if backend is Backend.cpu else f"{backend}:{prepared.device}"
    return ServedModel(Service(model, engine, config.serve), props, engine.run, plan, device, prepared.identity)
