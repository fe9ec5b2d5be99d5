"""The contents of /props: everything that a benchmark of the server should record with its results."""

from collections.abc import Collection
from dataclasses import asdict
from importlib.metadata import version

from luce.compat.released.limits_json import with_released_limits
from luce.conf.export import plain_settings
from luce.conf.schema import Config
from luce.conf.schema.model import SamplerConfig
from luce.engine.ipc.process import EngineDown
from luce.engine.startup.loading import Prepared
from luce.serve.chat.conversation import Json
from luce.serve.http.admission import Service
from luce.serve.pool.served import ServedModel


def fixed_props(prepared: Prepared, host: Json, given: Collection[str]) -> Json:
    """Returns the properties that never change. `given` holds the config keys that the command line set."""
    config, build = prepared.config, prepared.build
    manifest = build.manifest.model_dump(mode="json", include={"backend", "arch", "limits", "sizes"})
    manifest["limits"] = with_released_limits(manifest["limits"])
    return {
        "server": {"name": "luce", "version": version("luce"), "props_schema": 1},
        "model_path": str(prepared.weights),
        "build": {"id": build.directory.name, "directory": str(build.directory), "toolkit": build.toolkit, **manifest},
        "profile": config.profile,
        "sampler": _sampler(config, given),
        "non_thinking_sampler": asdict(config.model.sampler) | config.model.non_thinking_sampler.values,
        "settings": plain_settings(config),
        "host": host,
    }


def live_props(service: Service) -> Json:
    model, capabilities = service.model, service.model.capabilities
    try:
        plan = service.plan
    except EngineDown:
        plan = None
    return {
        "model": model.name,
        "synthetic_weights": model.synthetic,
        "context_length": plan and plan.request_context,
        "memory": plan and plan.to_json(),
        "template": {
            "tool_calls": capabilities.call_format and capabilities.call_format.name,
            "reasoning": capabilities.supports_reasoning,
            "keeps_reasoning": capabilities.keeps_reasoning,
            "system_in_place": capabilities.system_in_place,
        },
    }


def model_status(served: ServedModel) -> Json:
    """`status`, `modalities` and `architecture` have the forms that llama.cpp's server gives them."""
    takes_images = served.service.model.image_processor is not None
    return {
        "status": {"value": served.state} | ({"error": served.error} if served.error else {}),
        "device": served.device,
        "context_length": served.context,
        "memory_bytes": served.plan.total,
        "synthetic_weights": served.service.model.synthetic,
        "modalities": {"vision": takes_images, "audio": False},
        "architecture": {"input_modalities": ["text", *["image"] * takes_images], "output_modalities": ["text"]},
    }


def _sampler(config: Config, given: Collection[str]) -> Json:
    """Returns the default sampling parameters, each with the source of its value."""
    defaults, described = asdict(SamplerConfig()), {}
    for name, value in asdict(config.model.sampler).items():
        source = "default" if value == defaults[name] else "config"
        described[name] = {"value": value, "source": "command line" if f"model.sampler.{name}" in given else source}
    return described
