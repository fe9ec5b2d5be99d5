"""Expert offload: where each expert is, and how it moves. A policy decides which experts deserve the device.

Kernels read an expert in place, from device memory or across the bus from host memory, or a peer computes it.
An expert that is only on disk is fetched by the pass that needs it (templates/common/expert_offload.h).
So this module acts only between passes.
"""

from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from luce.codegen.manifest import EXPERT_USAGE, Manifest
from luce.conf.detect.device import GIB
from luce.engine.experts.peer import PeerModel
from luce.engine.experts.slots import (
    ExpertSlots,
    bytes_of,
    expert_sizes,
    layer_experts,
    peer_slot_sizes,
    with_less_host_memory,
)
from luce.engine.runtime.library import NativeError, NativeModel
from luce.progress import notice_once


class Location(IntEnum):
    DEVICE = 0
    HOST = 1
    DISK = 2
    PEER = 3


class PlacementPolicy(Protocol):
    def before_pass(self) -> None:
        """May set the experts' priorities, and swap experts."""

    def save(self) -> None:
        """Stores what the policy has learned, for the next start."""


PolicyFactory = Callable[["ExpertOffload"], PlacementPolicy]


class ExpertOffload:
    """Experts are numbered layer after layer. `groups` lists them by size, since only equal sizes can swap slots."""

    def __init__(
        self,
        model: NativeModel,
        manifest: Manifest,
        expert_slots: ExpertSlots,
        placement: PolicyFactory | None = None,
        peer: PeerModel | None = None,
    ) -> None:
        self._model, self._manifest, self.peer = model, manifest, peer
        self.per_layer = layer_experts(manifest)
        self._sizes = np.repeat(expert_sizes(manifest), self.per_layer)
        self.groups = {size: np.flatnonzero(self._sizes == size) for size in expert_slots.device}
        self.location = np.full(len(self._sizes), Location.DISK, np.int8)
        # The experts of highest priority get the best slots.
        self.priority = np.zeros(len(self._sizes))
        # A slot is named by its offset, which runs through the device's memory for experts and on through the host's.
        # The peer's offsets start anew.
        self._offsets = np.zeros(len(self._sizes), np.int64)
        self._sources: dict[int, NDArray[np.uint8]] = {}

        expert_slots = self._allocate(expert_slots)
        self._free = _slot_offsets(expert_slots, peer_slot_sizes(manifest))
        self._swap_slots = {size: self._free[Location.HOST, size].pop() for size in expert_slots.host}
        self._is_filled = False
        tensors = {index: manifest.tensors[index].file_bytes for layer in manifest.expert_layers for index in layer}
        zeros = np.zeros(max(tensors.values()), np.uint8)  # never written, so it takes no memory
        for index, nbytes in tensors.items():
            self.set_source(index, zeros[:nbytes])
        self.policy = placement(self) if placement else None

    def before_pass(self) -> None:
        if not self._is_filled:
            self.fill()
        if self.policy:
            self.policy.before_pass()

    def close(self) -> None:
        if self.policy:
            self.policy.save()

    def uses(self, layer: int | None = None) -> NDArray[np.uint32]:
        """Returns each expert's use counter, in all layers or in one. Counters wrap, so only differences matter."""
        exports = self._manifest.exports
        layers = len(self._manifest.expert_layers) if layer is None else 1
        rows = self._model.read(list(exports).index(EXPERT_USAGE), layer or 0, layers, exports[EXPERT_USAGE])
        return rows.view(np.uint32)[:, : self.per_layer].flatten()

    def set_source(self, tensor: int, data: NDArray[np.uint8]) -> None:
        """Keeps the tensor's bytes, and reloads its experts that have a slot. A tensor with no source is zeros."""
        source = np.ascontiguousarray(data).reshape(self.per_layer, -1)
        self._model.set_expert_source(tensor, source)
        self._sources[tensor] = source
        layer = next(index for index, tensors in enumerate(self._manifest.expert_layers) if tensor in tensors)
        experts = np.arange(self.per_layer) + layer * self.per_layer
        for expert in experts[self.location[experts] != Location.DISK].tolist():
            self._load(expert, self.location[expert], int(self._offsets[expert]), only=tensor)

    def fill(self, advance: Callable[[int], object] = lambda count: None) -> None:
        """Gives the free slots to the experts of highest priority. Among equals, the layers take turns."""
        wanted = np.full_like(self.location, Location.DISK)
        for size, group in self.groups.items():
            waiting = group[self.location[group] == Location.DISK]
            waiting = waiting[np.lexsort((waiting % self.per_layer, -self.priority[waiting]))]
            for location in (Location.DEVICE, Location.HOST, Location.PEER):
                taken, waiting = np.split(waiting, [len(self._free[location, size])])
                wanted[taken] = location
        for expert, location in enumerate(map(Location, wanted.tolist())):  # in the file's order, for sequential reads
            if location != Location.DISK:
                self._admit(expert, location)
            advance(1)
        self._is_filled = True
        if self.peer:
            self.peer.pin_for(self._model)

    def swap(self, promoted: int, demoted: int) -> None:
        """Moves `promoted` to the device. `demoted` leaves the device, for the location that `promoted` had."""
        size, location = self._sizes[promoted], self.location[promoted]
        if location == Location.HOST:
            device_slot = int(self._offsets[demoted])
            host_slot, self._swap_slots[size] = self._swap_slots[size], int(self._offsets[promoted])
            self._copy(demoted, Location.HOST, host_slot)
            self._copy(promoted, Location.DEVICE, device_slot)
            return
        self.evict(demoted)
        self.evict(promoted)
        self._admit(promoted, Location.DEVICE)
        if location == Location.PEER:
            self._admit(demoted, Location.PEER)

    def evict(self, expert: int) -> None:
        """Frees the expert's slot, if it has one."""
        location, number = self.location[expert], int(expert) % self.per_layer
        if location == Location.DISK:
            return
        for tensor, _ in self._matrices(expert, location):
            self._model.release_expert(tensor, number)
            if self.peer and location == Location.PEER:
                self.peer.release_matrix(tensor, number)
        self._free[location, self._sizes[expert]].append(int(self._offsets[expert]))
        self.location[expert] = Location.DISK

    def _allocate(self, wanted: ExpertSlots) -> ExpertSlots:
        """Returns the slots that it got. A system may limit pinned memory, as WSL2 does to as little as 0.5 GiB."""
        slots = wanted
        while True:
            try:
                self._model.allocate_experts(bytes_of(slots.device), bytes_of(slots.host), slots.cache)
                break
            except NativeError as error:
                if not slots.host or "pinning host memory" not in str(error):
                    raise
                slots = with_less_host_memory(self._manifest, slots)
        if slots != wanted:
            notice_once(
                f"The system refused to pin {bytes_of(wanted.host) / GIB:.2f} GiB for experts; using "
                f"{bytes_of(slots.host) / GIB:.2f} GiB, and reading the other experts from the file, which is slower."
            )
        if self.peer:
            self.peer.attach_to(self._model, slots.peer_bytes)
        return slots

    def _admit(self, expert: int, location: int) -> None:
        slot = self._free[location, self._sizes[expert]].pop()
        self._load(expert, location, slot)
        self.location[expert], self._offsets[expert] = location, slot

    def _load(self, expert: int, location: int, slot: int, only: int | None = None) -> None:
        """Repacks the expert's matrices from the file into a slot, or `only` that tensor's."""
        number = int(expert) % self.per_layer
        for tensor, start in self._matrices(expert, location):
            if only not in (None, tensor):
                continue
            if self.peer and location == Location.PEER:
                self.peer.load_matrix(tensor, number, slot + start, self._sources[tensor][number])
                self._model.release_expert(tensor, number, slot + start)
            else:
                self._model.move_expert(tensor, number, slot + start, self._sources[tensor][number])

    def _copy(self, expert: int, location: int, slot: int) -> None:
        """Moves the expert between the device and the host, where its layout is the same."""
        for tensor, start in self._matrices(expert, location):
            self._model.move_expert(tensor, expert % self.per_layer, slot + start, int(self._offsets[expert]) + start)
        self.location[expert], self._offsets[expert] = location, slot

    def _matrices(self, expert: int, location: int) -> Iterator[tuple[int, int]]:
        """Yields each of the expert's tensors, and where its matrix starts within a slot of that location."""
        start, peer = 0, self.peer if location == Location.PEER else None
        for tensor in self._manifest.expert_layers[expert // self.per_layer]:
            yield tensor, start
            start += peer.matrix_bytes(tensor) if peer else self._manifest.tensors[tensor].expert_bytes


def _slot_offsets(slots: ExpertSlots, peer_sizes: Mapping[int, int]) -> dict[tuple[int, int], list[int]]:
    """Lists the slots of each location and size."""
    offsets: dict[tuple[int, int], list[int]] = {}
    end = 0
    for location, counts in ((Location.DEVICE, slots.device), (Location.HOST, slots.host), (Location.PEER, slots.peer)):
        end = 0 if location is Location.PEER else end
        for size in slots.device:
            stride = peer_sizes[size] if location is Location.PEER else size
            start, end = end, end + counts.get(size, 0) * stride
            offsets[location, size] = list(range(start, end, stride))
    return offsets
