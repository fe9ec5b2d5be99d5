"""The memory plan: what a build needs of its device, and how much context the rest holds."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from luce.codegen.manifest import Manifest
from luce.codegen.plan import ceil_div
from luce.compat.released.memory_json import with_released_keys
from luce.conf import detect
from luce.conf.detect.device import GIB
from luce.conf.peer import peer_of
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.engine.experts.slots import ExpertSlots, all_experts, bytes_of, expert_slots_within
from luce.engine.startup.remedies import MAX_REMEDIES, Demand, cpu_offer, remedies_for
from luce.errors import LuceError

# Reserved on a GPU for the driver's context, the kernels' code and the CUDA graphs.
DRIVER_BYTES = 768 * 2**20
# Sliding windows can make a state slot larger than this. The slots then get at most STATE_SHARE of the free memory,
# so that fewer requests run, but the KV cache is not crowded out.
LARGE_STATE_BYTES = 2**28
STATE_SHARE = 2 / 3
# By default, offloaded experts take at most this share of the host's free memory.
# The rest is for the model file's page cache and for other programs.
HOST_SHARE = 0.75
# An automatic context of this length is worth more than the headroom, and more than keeping experts on the device.
MIN_AUTO_CONTEXT = 32768
# Beyond that length, it takes at most this share of the memory that offloaded experts could have.
OFFLOAD_KV_SHARE = 0.5
# Beside pooled slots, this many tokens have pages of their own, so that short requests can use every slot.
MIN_DEDICATED_TOKENS = 8192


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes, and contexts in tokens. `capacity` and `largest_context` are None for an unknown device."""

    weights: int
    drafter: int
    kv: int
    state: int
    scratch: int
    driver: int
    capacity: int | None
    # The KV cache that all running requests share.
    context: int
    # The most that one request may use of it.
    request_context: int
    largest_context: int | None
    # The pages that `kv` counts. If the build pools its slots, unused slots hold the rest of the context.
    pages: int
    slots: int
    scorer: int = 0
    # The host memory that KVFlash needs for the pages of one request that fills the context.
    cold: int = 0
    # With expert offload, `weights` leaves out the experts, and these slots hold them.
    expert_slots: ExpertSlots = field(default_factory=ExpertSlots)
    # The part of `capacity` that automatic settings try to leave to other programs.
    headroom: int = 0
    # The weights in pinned host memory, which `total` leaves out.
    host_weights: int = 0
    # If the plan does not fit, each of these would make it fit.
    remedies: tuple[str, ...] = ()
    # The vision encoder, which is allocated at the first image. It counts in `total` only if it then stays there.
    encoder: int = 0
    streamed_encoder: int = 0
    # For a model that is split by layers, each part's plan in pipeline order. The sizes above are the last part's.
    split: tuple["PartPlan", ...] = ()

    @property
    def experts(self) -> int:
        return self.expert_slots.device_bytes

    @property
    def parts(self) -> dict[str, int]:
        names = ("weights", "experts", "drafter", "scorer", "encoder", "kv", "state", "scratch", "driver")
        return {name: getattr(self, name) for name in names}

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def problem(self) -> str | None:
        """Says why the plan does not fit, and what to change. It is None for a plan that fits."""
        if self.split:
            return next((part.problem for part in reversed(self.split) if part.problem), None)
        if self.capacity is None or self.total <= self.capacity:
            return None
        parts = ", ".join(f"{name} {size / GIB:.2f}" for name, size in self.parts.items() if size)
        sizes = f"needs {self.total / GIB:.2f} GiB ({parts}), but {self.capacity / GIB:.2f} GiB is available"
        subject = "the model does not fit: it"
        if self.largest_context:
            subject = "with its pools the model" if self.cold else f"a context of {self.context} tokens"
        return f"{subject} {sizes}; {', or '.join(self.remedies)}"

    @property
    def part_plans(self) -> list["MemoryPlan"]:
        """Each part's plan, or only this one. The main part's includes what was added later, such as an encoder."""
        return [*(part.plan for part in self.split[:-1]), replace(self, split=())]

    def by_device(self, main: str) -> dict[str, list["MemoryPlan"]]:
        """Returns the plans that lie on each device. `main` names the device of a model that is not split."""
        plans: dict[str, list[MemoryPlan]] = {}
        for device, plan in zip([part.device for part in self.split] or [main], self.part_plans, strict=True):
            plans.setdefault(device, []).append(plan)
        return plans

    def to_json(self) -> dict[str, Any]:
        return with_released_keys(asdict(self))

    def require_fit(self) -> None:
        if self.problem:
            raise LuceError(self.problem)


@dataclass(frozen=True)
class PartPlan:
    """The plan of a split model's layers from `first_layer` up to `end_layer`. `hardware` names the device's config."""

    device: str
    hardware: str
    first_layer: int
    end_layer: int
    plan: MemoryPlan

    @property
    def problem(self) -> str | None:
        where = f"on {self.device} ({self.hardware}), which has {self.end_layer - self.first_layer} of the layers"
        return self.plan.problem and f"{where}, {self.plan.problem}, or change split.layers or split.devices"


def plan_device_memory(manifest: Manifest, config: Config, free_bytes: int | None, *, scorer_bytes: int) -> MemoryPlan:
    """Plans for `free_bytes`, or else for `hardware.memory_gib`. The plan may not fit: see `require_fit`."""

    def excess_bytes(demand: Demand) -> int:
        other = _plan(demand, free_bytes)
        return other.total - (other.capacity or other.total)

    demand = Demand(manifest, config, scorer_bytes)
    plan = _plan(demand, free_bytes)
    if not plan.problem:
        return plan
    remedies = remedies_for(demand, plan.largest_context or 0, excess_bytes)
    if not plan.largest_context:
        useful = demand.with_setting("kv", context=config.kv.context or min(MIN_AUTO_CONTEXT, manifest.trained_context))
        read_bytes = sum(kernel.decode_bytes for kernel in manifest.kernels)
        share = (excess_bytes(useful) + plan.headroom) / (plan.weights + plan.state + _plan(useful, free_bytes).kv)
        offer = cpu_offer(config, read_bytes, share)
        remedies = remedies[: MAX_REMEDIES - len(offer)] + offer
    return replace(plan, remedies=remedies)


def _plan(demand: Demand, free_bytes: int | None) -> MemoryPlan:
    manifest, config = demand.manifest, demand.config
    sizes, page_tokens, slots = manifest.sizes, manifest.limits.page_tokens, config.serve.max_running
    capacity = free_bytes if free_bytes is not None else int(config.hardware.memory_gib * GIB) or None
    driver = headroom = 0
    if manifest.backend is not Backend.cpu:
        # What is free now already leaves out the desktop's share.
        desktop_gib = config.hardware.desktop_gib if free_bytes is None else 0
        driver, headroom = DRIVER_BYTES, int((config.memory.headroom_gib + desktop_gib) * GIB)
    fixed = sizes.weights + sizes.drafter + demand.scorer_bytes + sizes.scratch + driver

    room = None
    if capacity is not None:
        min_experts = _expert_slots(manifest, config, 0).device_bytes
        for_caches = capacity - fixed - min_experts
        experts_compete = bool(manifest.expert_layers) and config.experts.resident is None
        if sizes.state_slot > LARGE_STATE_BYTES:
            slots = max(1, min(slots, int(STATE_SHARE * for_caches) // sizes.device_slot))
        for_pages = for_caches - slots * sizes.device_slot
        preferred = for_pages - headroom
        if experts_compete:
            preferred = min(preferred, int(OFFLOAD_KV_SHARE * (preferred + min_experts)))
        room = _KvRoom(manifest, slots, for_pages, preferred)

    pool_tokens = config.kvflash.pool * config.kvflash.pools
    context = config.kv.context
    if context is None and pool_tokens:
        context = manifest.trained_context
    elif context is None:
        context = wanted_context(manifest, config)
        if room:
            context = min(context, room.automatic_context)
    request_context = min(context, manifest.trained_context)

    pages = ceil_div(pool_tokens or context, page_tokens)
    if room:
        pages = room.dedicated_pages(pages)
    kv, state = pages * sizes.kv_page, slots * sizes.device_slot
    return MemoryPlan(
        weights=sizes.weights,
        drafter=sizes.drafter,
        kv=kv,
        state=state,
        scratch=sizes.scratch,
        driver=driver,
        capacity=capacity,
        context=context,
        request_context=request_context,
        largest_context=room.largest_context if room else None,
        pages=pages,
        slots=slots,
        scorer=demand.scorer_bytes,
        cold=ceil_div(request_context, page_tokens) * sizes.kv_page if pool_tokens else 0,
        expert_slots=_expert_slots(
            manifest, config, None if capacity is None else capacity - headroom - fixed - kv - state
        ),
        headroom=headroom,
        host_weights=sizes.host_weights,
    )


def wanted_context(manifest: Manifest, config: Config) -> int:
    """Returns the context that an unset `kv.context` stands for on a device with ample memory."""
    return min(config.kv.auto_context, manifest.trained_context)


@dataclass(frozen=True)
class _KvRoom:
    """`nbytes` is what the device has left for pages beside all of its `slots`.

    `preferred_bytes` is the part that spares the headroom and the offloaded experts.
    """

    manifest: Manifest
    slots: int
    nbytes: int
    preferred_bytes: int

    @property
    def largest_context(self) -> int:
        pages = self._pages_in(self.nbytes)
        return self._context_of(pages) if pages else 0

    @property
    def automatic_context(self) -> int:
        return self._context_of(self._automatic_pages)

    def dedicated_pages(self, pages: int) -> int:
        """Returns how many of the pages get memory of their own. Unused slots hold those for which there is none."""
        return max(min(pages, self._automatic_pages), pages - self._borrowable_pages)

    @property
    def _automatic_pages(self) -> int:
        """The headroom and the experts' device memory shrink only for the pages that the two minimums need."""
        page_tokens = self.manifest.limits.page_tokens
        minimum = max(MIN_AUTO_CONTEXT // page_tokens - self._borrowable_pages, MIN_DEDICATED_TOKENS // page_tokens)
        return max(self._pages_in(self.preferred_bytes), min(minimum, self._pages_in(self.nbytes)), 1)

    @property
    def _borrowable_pages(self) -> int:
        return (self.slots - 1) * self.manifest.sizes.slot_pages

    def _pages_in(self, nbytes: int) -> int:
        return max(0, nbytes) // max(self.manifest.sizes.kv_page, 1)

    def _context_of(self, dedicated_pages: int) -> int:
        return (dedicated_pages + self._borrowable_pages) * self.manifest.limits.page_tokens


def _expert_slots(manifest: Manifest, config: Config, free_bytes: int | None) -> ExpertSlots:
    """`free_bytes` is what the device has left for experts, or None if that is unknown."""
    settings, total = config.experts, bytes_of(all_experts(manifest))
    if not total:
        return ExpertSlots()
    device = total if free_bytes is None else free_bytes
    host = HOST_SHARE * detect.devices(Backend.cpu)[0].free_bytes
    if config.hardware.unified_memory:
        device = device if device >= total else int(HOST_SHARE * device)
    if settings.resident is not None:
        device = int(settings.resident * total)
    if config.hardware.unified_memory:
        host = max(0, host - device) if manifest.peer else 0
    if manifest.peer and manifest.peer.backend is not Backend.cpu:
        host = _peer_gpu_bytes(manifest.peer, config)
    host_bytes = int(host if settings.host_gb is None else settings.host_gb * 1e9)
    within = partial(expert_slots_within, manifest, host_bytes=host_bytes, streams=bool(settings.stream_tokens))
    slots = within(device, cache_is_extra=settings.resident is not None)
    # The cache for experts on disk must not cost context, so without room beside `resident` it is a part of that.
    if any(slots.on_disk.values()) and free_bytes is not None and slots.device_bytes > max(device, free_bytes):
        return within(max(device, free_bytes))
    return slots


def _peer_gpu_bytes(manifest: Manifest, config: Config) -> float:
    """Returns what the GPU of `experts.device` has for experts. `manifest` is the peer's own."""
    peer = peer_of(config)
    assert peer
    hardware, found = peer.config.hardware, peer.device.found
    capacity = found.free_bytes if found else (hardware.memory_gib - hardware.desktop_gib) * GIB
    needed = manifest.sizes.total(pages=1, slots=1) + DRIVER_BYTES + config.memory.headroom_gib * GIB
    room = (capacity - needed) * (HOST_SHARE if hardware.unified_memory else 1)
    asked = (config.experts.host_gb or 0) * 1e9
    if room <= 0 or asked > capacity - needed:
        has = f"experts.device={peer.device.name} has room for {max(0, capacity - needed) / 1e9:.1f} GB of experts"
        raise LuceError(f"{has}; {'lower experts.host_gb' if room > 0 else 'choose another device'}")
    return room
