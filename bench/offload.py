"""`luce bench offload`: the decode speed with some experts offloaded, against that with all of them on the device.

A random router uses all experts equally, which no trained model does.
So the benchmark scales down the router logits of the offloaded experts until they get a chosen share of the tokens.
Both runs use those routers, and must sample the same tokens unless `experts.device` is set.
"""

from dataclasses import dataclass, replace
from statistics import median
from time import perf_counter
from typing import Literal

import numpy as np
from gguf import dequantize, quantize
from numpy.typing import NDArray
from pydantic import BaseModel

from luce.bench.host import Host, host_for
from luce.bench.session import model_title, plain_decoding
from luce.build.checks import require_working
from luce.conf.schema import Config
from luce.conf.schema.experts import ExpertsConfig
from luce.engine.experts.offload import Location
from luce.engine.runtime.runner import Sampling, ScheduledSequence, Weights
from luce.errors import LuceError
from luce.models.gguf.quant_mix import role_of
from luce.models.sources.resolve import header_for
from luce.models.sources.synthetic import is_synthetic
from luce.pipeline import fetch_weights, load_runner, prepare
from luce.tables import aligned

# The share of the experts on the device, unless `experts.resident` is set.
DEFAULT_RESIDENT = 0.6
# The number of random router outputs from which the miss rate of a scale factor is estimated.
_CALIBRATION_TOKENS = 2000


class OffloadResult(BaseModel, frozen=True):
    version: Literal[1] = 1
    model: str
    random_weights: bool
    host: Host
    resident: float
    # The median decode step with all experts on the device, and with offload.
    resident_ms: float
    offloaded_ms: float
    # The share of the routed tokens whose expert was not on the device when decoding began.
    miss_rate: float
    same_tokens: bool
    # The `experts.device` that computed the offloaded experts. It rounds differently, so the tokens may differ.
    peer: str | None = None


class SkewedRouters:
    """A model's weights, with routers that seldom choose an expert beyond the first `resident` share of a layer."""

    def __init__(self, weights: Weights, resident: float, miss_rate: float) -> None:
        self._weights, self.header = weights, weights.header
        metadata, family = self.header.metadata, self.header.architecture
        experts, top_k = metadata[f"{family}.expert_count"], metadata[f"{family}.expert_used_count"]
        is_offloaded = np.arange(experts) >= round(resident * experts)
        logits = np.random.default_rng(0).standard_normal((_CALIBRATION_TOKENS, experts))

        def miss_rate_error(scale: float) -> float:
            chosen = np.argsort(logits * np.where(is_offloaded, scale, 1))[:, -top_k:]
            return abs(float(is_offloaded[chosen].mean()) - miss_rate)

        scale = min(np.linspace(0, 1, 101).tolist(), key=miss_rate_error)
        self._scales = np.where(is_offloaded, scale, 1).astype(np.float32)[:, None]

    def data(self, name: str) -> NDArray[np.uint8]:
        data, tensor = self._weights.data(name), self.header.tensors[name]
        if role_of(tensor) != "ffn_gate_inp":
            return data
        router = dequantize(data, tensor.type).reshape(tensor.shape)
        return quantize(router * self._scales, tensor.type).view(np.uint8).ravel()


@dataclass(frozen=True)
class _Decoded:
    tokens: list[int]
    step_ms: float
    miss_rate: float


def measure_offload(config: Config) -> OffloadResult:
    settings, header = config.bench.offload, header_for(config.model)
    if not header.metadata.get(f"{header.architecture}.expert_count"):
        raise LuceError(f"{config.model.name} has no experts to offload; choose a mixture-of-experts model")
    resident = DEFAULT_RESIDENT if config.experts.resident is None else config.experts.resident
    config = plain_decoding(config, context=settings.steps + 1)
    require_working(config)
    weights = SkewedRouters(fetch_weights(config), resident, settings.miss_rate)
    # Without saved counts and without promotion, the first experts of each layer are the resident ones throughout.
    offload = replace(config.experts, offload=True, resident=resident, moves=0, save_counts=False)
    baseline = _decode(replace(config, experts=ExpertsConfig(offload=False)), weights)
    offloaded = _decode(replace(config, experts=offload), weights)
    return OffloadResult(
        model=config.model.name,
        random_weights=is_synthetic(weights.header),
        host=host_for(config.hardware),
        resident=resident,
        resident_ms=baseline.step_ms,
        offloaded_ms=offloaded.step_ms,
        miss_rate=offloaded.miss_rate,
        same_tokens=offloaded.tokens == baseline.tokens,
        peer=config.experts.device,
    )


def offload_report(result: OffloadResult) -> str:
    speed = result.resident_ms / result.offloaded_ms
    table = [
        ["Experts on the device", "Miss rate", "Decode step, ms", "Speed"],
        ["100%", "0.0%", f"{result.resident_ms:.2f}", "100%"],
        [f"{result.resident:.0%}", f"{result.miss_rate:.1%}", f"{result.offloaded_ms:.2f}", f"{speed:.0%}"],
    ]
    tokens = "Both runs sampled the same tokens." if result.same_tokens else "The runs sampled DIFFERENT tokens."
    if result.peer:
        tokens = f"The offloaded experts were computed on {result.peer}, which rounds differently. {tokens}"
    return "\n".join([model_title(result.model, result.random_weights, result.host), "", *aligned(table), "", tokens])


def _decode(config: Config, weights: Weights) -> _Decoded:
    prepared, _ = prepare(config)
    runner, _ = load_runner(prepared.build, prepared.config, weights)
    with runner:
        offload = runner.experts
        if offload:
            is_offloaded, uses_before = offload.location != Location.DEVICE, offload.uses()
        sequence, sampling = runner.new_sequence(), Sampling(seed=0, temperature=1.0)
        tokens, step_ms = [1], []
        for _step in range(config.bench.offload.steps):
            began = perf_counter()
            tokens += runner.forward([ScheduledSequence(sequence, tokens[-1:], sampling=sampling)])[0]
            step_ms.append((perf_counter() - began) * 1e3)
        miss_rate = float(np.average(is_offloaded, weights=offload.uses() - uses_before)) if offload else 0.0
    return _Decoded(tokens, median(step_ms), miss_rate)
