"""How many expert slots each location gets. A slot holds all the matrices of one expert, with no padding."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil

from luce.codegen.manifest import Manifest
from luce.conf.schema.hardware import Backend

# For streaming, the expert cache has this many times the slots of a layer's average share of the peer's experts.
STREAMING_MARGIN = 1.5


@dataclass(frozen=True)
class ExpertSlots:
    """Each mapping takes an expert's size in bytes to a count. Sizes differ where layers differ in quant type."""

    device: Mapping[int, int] = field(default_factory=dict)
    host: Mapping[int, int] = field(default_factory=dict)
    # The experts that have no slot.
    on_disk: Mapping[int, int] = field(default_factory=dict)
    # The slots of `experts.device`. They too are keyed by the size on the main device, and take `peer_bytes` in all.
    peer: Mapping[int, int] = field(default_factory=dict)
    peer_bytes: int = 0
    # The slots of the device's expert cache, each of the largest size. A pass fetches the experts on disk into them.
    cache: int = 0

    @property
    def cache_bytes(self) -> int:
        return self.cache * max(self.device, default=0)

    @property
    def device_bytes(self) -> int:
        return bytes_of(self.device) + self.cache_bytes


def bytes_of(counts: Mapping[int, int]) -> int:
    return sum(size * count for size, count in counts.items())


def expert_sizes(manifest: Manifest) -> list[int]:
    """Returns the bytes of one expert in each layer."""
    return [sum(manifest.tensors[index].expert_bytes for index in layer) for layer in manifest.expert_layers]


def layer_experts(manifest: Manifest) -> int:
    """Returns how many experts a layer has."""
    return manifest.tensors[manifest.expert_layers[0][0]].shape[0] if manifest.expert_layers else 0


def all_experts(manifest: Manifest) -> dict[int, int]:
    """Returns how many experts the model has of each size."""
    return {size: layers * layer_experts(manifest) for size, layers in Counter(expert_sizes(manifest)).items()}


def peer_slot_sizes(manifest: Manifest) -> dict[int, int]:
    """Maps an expert's size on the main device to that of its slot on the peer, whose layout may differ."""
    sizes: dict[int, int] = {}
    for own, on_peer in zip(expert_sizes(manifest), expert_sizes(manifest.peer or manifest), strict=True):
        sizes[own] = max(sizes.get(own, 0), on_peer)
    return sizes


def can_stream(manifest: Manifest) -> bool:
    """A second GPU runs a long prompt faster than it could send its experts."""
    return manifest.backend is not Backend.cpu and manifest.peer is not None and manifest.peer.backend is Backend.cpu


def expert_slots_within(
    manifest: Manifest, device_bytes: int, host_bytes: int, *, streams: bool = True, cache_is_extra: bool = False
) -> ExpertSlots:
    """`host_bytes` is for the peer, if there is one. A CPU build without a peer has only device slots.

    The expert cache is a part of `device_bytes`, unless `cache_is_extra`.
    A pass may need all of a layer's experts from the disk, so the cache then exceeds the budget if it must.
    """
    per_layer, largest = layer_experts(manifest), max(expert_sizes(manifest), default=1)

    def with_cache(cache: int) -> ExpertSlots:
        return _slots(manifest, device_bytes - (0 if cache_is_extra else cache * largest), host_bytes, cache)

    slots = with_cache(0)
    if streams and can_stream(manifest):
        cache = min(per_layer, ceil(STREAMING_MARGIN * sum(slots.peer.values()) / len(manifest.expert_layers)))
        slots = with_cache(cache if cache_is_extra else min(cache, max(0, device_bytes) // largest))
    return with_cache(per_layer) if any(slots.on_disk.values()) else slots


def with_less_host_memory(manifest: Manifest, slots: ExpertSlots) -> ExpertSlots:
    """Halves the host's slots, and leaves the experts that lose theirs on disk."""
    return expert_slots_within(manifest, slots.device_bytes, bytes_of(slots.host) // 2)


def _slots(manifest: Manifest, device_bytes: int, other_bytes: int, cache: int) -> ExpertSlots:
    experts, sizes = all_experts(manifest), peer_slot_sizes(manifest)
    device = _share(experts, bytes_of(experts), device_bytes)
    rest = {size: count - device[size] for size, count in experts.items()}
    if manifest.peer:
        peer = _share(rest, sum(sizes[size] * count for size, count in rest.items()), other_bytes)
        on_disk = {size: count - peer[size] for size, count in rest.items()}
        return ExpertSlots(device, {}, on_disk, peer, sum(sizes[size] * count for size, count in peer.items()), cache)
    # The host has one spare slot of each size, through which two experts swap.
    wanted = {size: count + 1 for size, count in rest.items() if count and manifest.backend is not Backend.cpu}
    host = {size: count for size, count in _share(wanted, bytes_of(wanted), other_bytes).items() if count > 1}
    return ExpertSlots(device, host, {size: count + 1 - host.get(size, 1) for size, count in rest.items()}, cache=cache)


def _share(counts: Mapping[int, int], total_bytes: int, nbytes: int) -> dict[int, int]:
    """Returns the same share of each count, such that they take `nbytes` of the `total_bytes` that all would."""
    return {size: count * max(0, min(nbytes, total_bytes)) // max(total_bytes, 1) for size, count in counts.items()}
