"""The prefix cache's three tiers: the device while requests leave room there, then host memory, and the disk.

Each tier evicts in LRU order. A use touches a path from its leaf up, so leaves are evicted before shared roots.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import count

import numpy as np
from numpy.typing import NDArray

from luce.conf.schema.serve import PrefixCacheConfig
from luce.engine.prefixes.files import DiskStore, EvictedEntry
from luce.engine.prefixes.tree import Entry, Node
from luce.engine.runtime.library import CacheLocation
from luce.engine.runtime.pool import Pool, PoolExhausted
from luce.engine.runtime.runner import Runner

GB = 10**9
# So many keys of dropped pages are remembered, to tell why a request misses.
_MAX_DROPPED = 16384


class TieredStorage:
    def __init__(self, runner: Runner, settings: PrefixCacheConfig, files: DiskStore | None) -> None:
        self._runner, self._settings, self._files = runner, settings, files
        self._sizes = (runner.copy_bytes(is_state=False), runner.copy_bytes(is_state=True))
        self.is_recurrent = self._sizes[1] > 0
        self._on_device: dict[Pool, OrderedDict[Entry, int]] = {
            runner.pages: OrderedDict(),
            runner.slots: OrderedDict(),
        }
        self._in_ram: OrderedDict[Entry, None] = OrderedDict()
        self._clock = count(1)
        self.on_disk: set[Entry] = set()
        self.dropped: OrderedDict[str, None] = OrderedDict()
        self.ram_bytes = self.evictions = 0
        runner.pages.evictor = runner.slots.evictor = self

    @property
    def device_bytes(self) -> int:
        """The bytes on the device that only the cache refers to."""
        return self.evictable(self._runner.pages) * self._sizes[0] + self.evictable(self._runner.slots) * self._sizes[1]

    def size(self, entry: Entry) -> int:
        return self._sizes[entry.is_state]

    def pool(self, *, is_state: bool) -> Pool:
        return self._runner.slots if is_state else self._runner.pages

    def evictable(self, pool: Pool) -> int:
        return sum(1 for _ in self._evictable(pool))

    def evictable_numbers(self, pool: Pool) -> Iterator[int]:
        return (number for number in self._on_device[pool].values() if not pool.is_shared(number))

    def evict_one(self, pool: Pool) -> None:
        self._evict_from_device(next(self._evictable(pool)))

    def evict(self, pool: Pool, number: int) -> None:
        self._evict_from_device(next(entry for entry in self._on_device[pool] if entry.number == number))

    def next_snapshot_to_spill(self) -> Entry | None:
        """Returns the snapshot that allocating a slot now would first copy to host memory, if there is one."""
        slots = self._runner.slots
        victim = None if slots.free else next(self._evictable(slots), None)
        return victim if victim and self._spills(victim) else None

    def touch(self, entries: Iterable[Entry]) -> None:
        """Marks the entries as used, in order, so the last becomes the most recently used."""
        for entry in entries:
            entry.last_use = next(self._clock)
            if entry.number is not None:
                self._on_device[self.pool(is_state=entry.is_state)].move_to_end(entry)
            if entry.data is not None:
                self._in_ram.move_to_end(entry)

    def copy_of(self, number: int, *, is_state: bool) -> CacheLocation:
        """Copies a page or a slot for `put`: on the device if there is room, or else to the host."""
        try:
            (copy,) = self.pool(is_state=is_state).allocate(1)
        except PoolExhausted:
            return self._runner.copy_out(number, is_state=is_state)
        self._runner.copy(copy, number, is_state=is_state)
        return copy

    def put(self, entry: Entry, location: CacheLocation) -> None:
        """Takes ownership of a page or a slot, and releases it if the entry already has one.

        Nothing is evicted until `trim`.
        """
        pool = self.pool(is_state=entry.is_state)
        if not isinstance(location, int):
            self._put_in_ram(entry, location)
        elif entry.number is None:
            entry.number = self._on_device[pool][entry] = location
        else:
            pool.release([location])

    def locate(self, entry: Entry) -> CacheLocation:
        """Returns the entry from the fastest tier that has it. Raises CorruptEntry if none has."""
        if entry.number is not None:
            return entry.number
        if entry.data is not None:
            return entry.data
        if not (self._files and entry.on_disk):
            raise EvictedEntry(entry)
        return self._files.read(entry, self.size(entry))

    def bytes_of(self, entry: Entry) -> NDArray[np.uint8]:
        location = self.locate(entry) if entry.data is None else entry.data
        return self._runner.copy_out(location, is_state=entry.is_state) if isinstance(location, int) else location

    def trim(self) -> None:
        """Evicts until the device and host tiers are within their budgets."""
        if self._settings.device_gb is not None:
            evictable = sorted(
                (entry for pool in self._on_device for entry in self._evictable(pool)), key=lambda p: p.last_use
            )
            excess = sum(map(self.size, evictable)) - self._settings.device_gb * GB
            for entry in evictable:
                if excess > 0 and entry.number is not None:
                    self._evict_from_device(entry)
                excess -= self.size(entry)
        self._trim_ram()

    def remove_from_disk(self, entry: Entry) -> None:
        self._delete_file(entry)
        self._drop_if_lost(entry)

    def drop(self, entry: Entry) -> None:
        """Removes the entry and what is useless without it: a page's descendants, and pages that lead to no state."""
        node = entry.node
        if not node.parent or node.parent.children.get(node.tokens) is not node:
            return
        if entry.is_state:
            self._discard(entry)
            node.state = None
            if node.children:
                return
        while self.is_recurrent and (above := node.parent) and above.parent and not above.state:
            if len(above.children) > 1:
                break
            node = above
        assert node.parent
        del node.parent.children[node.tokens]
        for each in list(node.subtree()):
            self._forget(each)

    def _forget(self, node: Node) -> None:
        for entry in filter(None, (node.page, node.state)):
            self._discard(entry)
        node.children.clear()
        self.dropped[node.key] = None
        if len(self.dropped) > _MAX_DROPPED:
            self.dropped.popitem(last=False)

    def _evictable(self, pool: Pool) -> Iterator[Entry]:
        return (entry for entry, number in self._on_device[pool].items() if not pool.is_shared(number))

    def _spills(self, entry: Entry) -> bool:
        return entry.data is None and self.size(entry) <= self._settings.ram_gb * GB

    def _evict_from_device(self, entry: Entry) -> None:
        if self._spills(entry):
            self._put_in_ram(entry, self.bytes_of(entry))
        self._free_number(entry)
        self._drop_if_lost(entry)
        self._trim_ram()

    def _put_in_ram(self, entry: Entry, data: NDArray[np.uint8]) -> None:
        self._free_data(entry)
        entry.data, self._in_ram[entry] = data, None
        self.ram_bytes += self.size(entry)

    def _trim_ram(self) -> None:
        while self.ram_bytes > self._settings.ram_gb * GB:
            self._free_data(entry := next(iter(self._in_ram)))
            self._drop_if_lost(entry)

    def _drop_if_lost(self, entry: Entry) -> None:
        if entry.number is None and entry.data is None and not entry.on_disk:
            self.evictions += 1
            self.drop(entry)

    def _discard(self, entry: Entry) -> None:
        self._free_number(entry)
        self._free_data(entry)
        self._delete_file(entry)

    def _free_number(self, entry: Entry) -> None:
        if entry.number is not None:
            pool = self.pool(is_state=entry.is_state)
            pool.release([self._on_device[pool].pop(entry)])
            entry.number = None

    def _free_data(self, entry: Entry) -> None:
        if entry.data is not None:
            del self._in_ram[entry]
            entry.data = None
            self.ram_bytes -= self.size(entry)

    def _delete_file(self, entry: Entry) -> None:
        if self._files and entry.on_disk:
            self._files.delete(entry)
            self.on_disk.remove(entry)
            entry.on_disk = False
