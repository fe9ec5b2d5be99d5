"""Finds which earlier calls each call of the Megakernel must wait for, from the memory that they read and write."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from luce.codegen.plan import Buffer, Call


@dataclass(frozen=True)
class Dependencies:
    """Calls are named by their position."""

    # The calls that it waits for. Those that these have themselves waited for are left out.
    waits: tuple[int, ...]
    # The last earlier call that may have changed the batch, or -1. Even an op's prefetch reads the batch.
    batch_writer: int


def find_dependencies(calls: Sequence[Call]) -> list[Dependencies]:
    """Buffers are compared by address, since transient ones share memory."""
    found: list[Dependencies] = []
    # For each call, a bit for itself and for every call that is complete once it is.
    completed: list[int] = []
    batch_writer = -1
    for position, call in enumerate(calls):
        waits, covered, unchecked = [], 0, (1 << position) - 1
        while unchecked:
            earlier = unchecked.bit_length() - 1
            if _conflict(calls[earlier], call):
                waits.append(earlier)
                covered |= completed[earlier]
            unchecked &= ~(covered | 1 << earlier)
        completed.append(covered | 1 << position)
        found.append(Dependencies(tuple(waits), batch_writer))
        batch_writer = position if call.writes_batch else batch_writer
    return found


def _conflict(earlier: Call, later: Call) -> bool:
    if earlier.writes_batch or later.writes_batch:
        return True
    return _overlap(earlier.writes, later.reads | later.writes) or _overlap(earlier.reads, later.writes)


def _overlap(first: Iterable[Buffer], second: Iterable[Buffer]) -> bool:
    return any(
        a.region is b.region and a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes
        for a in first
        for b in second
    )
