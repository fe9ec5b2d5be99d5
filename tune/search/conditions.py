"""Everything but the search space that affects a trial's score. Workers share a study only if all of it is equal."""

import hashlib
from dataclasses import asdict
from operator import attrgetter
from typing import Any

from luce.bench.host import host_for
from luce.compat.settings import with_released_keys
from luce.conf.schema import Config
from luce.models.gguf.file import ModelFile
from luce.tune.profiles.record import Digests
from luce.tune.profiles.values import Values
from luce.tune.trials.workloads import Workload

SAMPLED_BYTES = 4096
_ROOFLINE_ONLY = ("int8_tops", "fp16_fp32_tflops", "fp16_fp16_tflops")


def kernel_conditions(config: Config, digests: Digests, fixed: Values) -> object:
    tune = config.tune
    hardware = _section(config, "hardware") | {"memory_gib": round(config.hardware.memory_gib)}
    hardware = {key: value for key, value in hardware.items() if key not in _ROOFLINE_ONLY}
    sections = [_section(config, key) for key in ("kernels", "batch", "draft", "ddtree")]
    if config.split.devices:
        sections.append(_section(config, "split"))
    model = [digests.model_dump(), sections, with_released_keys(fixed)]
    weights = _section(config, "tune.weights")
    long_weight = weights.pop("workload_context")
    objective = [tune.context, tune.verify_tokens, weights, tune.tolerance, config.bench.accepted]
    if tune.workload_context:
        objective += [tune.workload_context, long_weight, config.kv.label]
    return [host_for(config.hardware).device, hardware, model, objective]


def serving_conditions(config: Config, model: ModelFile, workload: Workload) -> object:
    """Returns the conditions that the serving stage adds to the kernel stage's.

    They include a sample of the weights, because the acceptance rate and the quality loss depend on their values.
    """
    weights = hashlib.sha256()
    for name in model.header.tensors:
        weights.update(model.data(name).reshape(-1)[:SAMPLED_BYTES].tobytes())
    keys = ("model.sampler", "model.thinking", "model.non_thinking_sampler", "tune.quality", "kv", "pflash", "kvflash")
    requests = [body.model_dump(mode="json") for body in workload.requests]
    limits = [config.tune.reply_tokens, config.serve.max_running]
    return [weights.hexdigest(), [_section(config, key) for key in keys], requests, limits]


def _section(config: Config, key: str) -> dict[str, Any]:
    """Returns a section's values under their stored keys, so that renaming a setting does not start a new study."""
    return with_released_keys(asdict(attrgetter(key)(config)), key)
