"""Copies a snapshot to host memory in a thread, before its slot is needed, so that the eviction stalls no decode step.

The 27B's snapshot has 157 MB, which take as long to copy as several decode steps take to run.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from luce.engine.prefixes.tiers import TieredStorage
from luce.engine.prefixes.tree import Entry
from luce.engine.runtime.runner import Runner

# A smaller snapshot is copied in less time than a request would spend waiting for the thread.
MIN_BYTES = 2**24


class _Copy(NamedTuple):
    entry: Entry
    # The entry's slot and its last use when the copy began. If either has changed, the slot may have been overwritten.
    version: tuple[int | None, int]
    data: Future[NDArray[np.uint8]]


class WriteBack:
    def __init__(self, runner: Runner, storage: TieredStorage) -> None:
        self._runner, self._storage = runner, storage
        self._thread = runner.exit_stack.enter_context(ThreadPoolExecutor(1, "luce-write-back"))
        self._copy: _Copy | None = None

    def is_slot_ready(self) -> bool:
        """Returns whether the next slot can be allocated without a long copy. If not, it has that copy made."""
        if self._copy:
            entry, version, data = self._copy
            if not data.done():
                return False
            self._copy = None
            if (entry.number, entry.last_use) == version:
                self._storage.put(entry, data.result())
                self._storage.trim()
        victim = self._storage.next_snapshot_to_spill()
        if victim is None or victim.number is None or self._storage.size(victim) < MIN_BYTES:
            return True
        data = self._thread.submit(self._runner.copy_out, victim.number, is_state=True)
        self._copy = _Copy(victim, (victim.number, victim.last_use), data)
        return False
