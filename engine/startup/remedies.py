"""Finds the settings that would make a memory plan fit. Each is checked by planning again with it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from luce.codegen.manifest import Manifest
from luce.codegen.plan import ceil_div
from luce.conf.detect.device import GIB
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend, HardwareConfig
from luce.models.kv_types import BITS, head_bytes

MAX_REMEDIES = 3
# A remedy must leave room for at least this many tokens.
MIN_USEFUL_CONTEXT = 2048
# The ratio between two KV types' sizes is taken at this head size.
_HEAD_DIM = 256
# The GB/s that are assumed where `hardware.bandwidth_gbs` is unknown. The CPU's is what dual-channel DDR5 delivers.
ASSUMED_CPU_GBS, ASSUMED_GPU_GBS = 60.0, 300.0


@dataclass(frozen=True)
class Demand:
    """All that decides how much memory a model needs."""

    manifest: Manifest
    config: Config
    scorer_bytes: int

    def with_sizes(self, **sizes: int) -> "Demand":
        return replace(
            self, manifest=self.manifest.model_copy(update={"sizes": self.manifest.sizes.model_copy(update=sizes)})
        )

    def with_setting(self, section: str, **values: object) -> "Demand":
        return replace(self, config=replace(self.config, **{section: replace(getattr(self.config, section), **values)}))


def remedies_for(demand: Demand, largest_context: int, excess_bytes: Callable[[Demand], int]) -> tuple[str, ...]:
    """Each remedy suffices alone. `excess_bytes` says by how much a demand exceeds the device."""
    config, found = demand.config, []
    if largest_context and not config.kvflash.pool:
        found.append(f"set kv.context={largest_context} or less")
    if not config.kv.context:
        demand = demand.with_setting("kv", context=min(MIN_USEFUL_CONTEXT, demand.manifest.trained_context))
    for alternatives in _changes(demand):
        fitting = (text for text, changed in alternatives if excess_bytes(changed) <= 0)
        if text := next(fitting, None):
            found.append(f"set {text}")
    if not found and (combination := _combination(demand, excess_bytes)):
        found.append(f"set {' and '.join(combination)}")
    excess, sizes = excess_bytes(demand), demand.manifest.sizes
    if excess < sizes.weights:
        file_gb = (sizes.weights + sizes.host_weights - excess) // 10**8 / 10
        found.append(f"choose a model.quant, or a smaller model, whose file is under {file_gb} GB")
    found.append(f"free {ceil_div(100 * excess, GIB) / 100:.2f} GiB of the device's memory")
    return tuple(found[:MAX_REMEDIES])


def bandwidth_of(hardware: HardwareConfig) -> float:
    return hardware.bandwidth_gbs or (ASSUMED_CPU_GBS if hardware.backend is Backend.cpu else ASSUMED_GPU_GBS)


def cpu_offer(config: Config, read_bytes: int, share: float) -> tuple[str, ...]:
    """Offers to run this share of the layers on the CPU, with its cost. A decode step reads `read_bytes` in all."""
    hardware = config.hardware
    if hardware.backend is Backend.cpu or hardware.unified_memory or config.split.devices or not 0 < share < 1:
        return ()
    on_gpu = read_bytes / bandwidth_of(hardware) / 1e9
    split = (1 - share) * on_gpu + share * read_bytes / ASSUMED_CPU_GBS / 1e9
    cost = f"about {share:.0%} of the layers then run on the CPU, and with RAM of {ASSUMED_CPU_GBS:.0f} GB/s"
    speeds = f"decoding is bounded by {1 / split:.0f} tok/s instead of {1 / on_gpu:.0f}"
    return (f"add the CPU with split.devices={hardware.backend}:0,cpu ({cost} {speeds})",)


def _combination(demand: Demand, excess_bytes: Callable[[Demand], int]) -> list[str]:
    """Returns a few settings that suffice together, or none. It takes the one that saves the most, time after time."""
    texts: list[str] = []
    while len(texts) < MAX_REMEDIES and (strongest := [values[-1] for values in _changes(demand) if values]):
        text, demand = min(strongest, key=lambda change: excess_bytes(change[1]))
        texts.append(text)
        if excess_bytes(demand) <= 0:
            return texts
    return []


def _changes(demand: Demand) -> Iterator[list[tuple[str, Demand]]]:
    """Yields the values of one setting at a time, the mildest value first. Lossless settings come before lossy ones."""
    config, sizes = demand.config, demand.manifest.sizes
    if config.experts.resident:
        shares = (tenths / 10 for tenths in range(9, -1, -1))
        yield [(f"experts.resident={share}", demand.with_setting("experts", resident=share)) for share in shares]
    if config.experts.offload is False:
        experts = sum(tensor.file_bytes for tensor in demand.manifest.tensors if "_exps.weight" in tensor.name)
        # Offloading keeps a few experts of every layer on the device, for which a tenth of them is ample.
        yield [("experts.offload=true", demand.with_sizes(weights=sizes.weights - experts * 9 // 10))]
    if config.kvflash.pool:
        pools = (config.kvflash.pool >> halvings for halvings in range(1, 8))
        valid = (pool // 64 * 64 for pool in pools if pool >= 1024)
        yield [(f"kvflash.pool={pool}", demand.with_setting("kvflash", pool=pool)) for pool in valid]
    counts = range(config.serve.max_running - 1, 0, -1)
    yield [(f"serve.max_running={count}", demand.with_setting("serve", max_running=count)) for count in counts]
    if sizes.drafter:
        yield [("draft=none", demand.with_sizes(drafter=0))]
    if demand.scorer_bytes:
        yield [("pflash.device=cpu", replace(demand, scorer_bytes=0))]
    if sizes.kv_page and not (config.kv.key_type or config.kv.value_type):
        current = head_bytes(config.kv.types[0], _HEAD_DIM)
        smaller = {kind: size for kind in BITS if (size := head_bytes(kind, _HEAD_DIM)) < current}
        yield [
            (f"kv.type={kind} (lossy)", _with_smaller_pages(demand, size / current).with_setting("kv", type=kind))
            for kind, size in smaller.items()
        ]


def _with_smaller_pages(demand: Demand, ratio: float) -> Demand:
    """A pooled slot keeps its size in bytes, and so covers more of the smaller pages."""
    sizes = demand.manifest.sizes
    kv_page = int(sizes.kv_page * ratio) + 1
    return demand.with_sizes(kv_page=kv_page, slot_pages=ceil_div(sizes.slot_pages * sizes.kv_page, kv_page))
