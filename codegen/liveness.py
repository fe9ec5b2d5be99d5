"""Gives every buffer of a plan its offset. Transient buffers that are never live together share memory."""

from collections.abc import Iterable, Sequence

from luce.codegen.plan import ALIGNMENT, KV, SCRATCH, STATE, Buffer, Call, Plan, Region, round_up
from luce.codegen.slot_layout import place_caches


def assign_offsets(plan: Plan, *, pools_slots: bool = False) -> dict[Region, int]:
    """Returns the size of each region."""
    sizes = dict.fromkeys(plan.regions, 0)
    for buffer in plan.buffers:
        if not buffer.transient and not buffer.alias_of:
            buffer.offset = sizes[buffer.region]
            sizes[buffer.region] += round_up(buffer.nbytes, ALIGNMENT)
    paged, states = ([buffer for buffer in plan.buffers if buffer.region == region] for region in (KV, STATE))
    plan.slot_layout = place_caches(paged, states, pool=pools_slots)
    for buffer in plan.buffers:
        if buffer.alias_of:
            buffer.offset = buffer.alias_of.offset
    sizes[SCRATCH] = _pack(live_ranges(plan.all_calls()), start=sizes[SCRATCH])
    return sizes


def live_ranges(calls: Iterable[Call]) -> dict[Buffer, range]:
    """Finds the calls from each transient buffer's first use to its last.

    Only the head reads what another stage has left, and it directly follows the body.
    """
    ranges: dict[Buffer, range] = {}
    for index, call in enumerate(calls):
        for buffer in (pointer.whole for pointer in call.pointers if pointer):
            if buffer.transient:
                assert buffer in ranges or buffer in call.writes, f"{call.kernel.name} reads the unset {buffer.label}"
                first = ranges[buffer].start if buffer in ranges else 0 if buffer.is_prewritten else index
                ranges[buffer] = range(first, index + 1)
    return ranges


def _pack(ranges: dict[Buffer, range], start: int) -> int:
    """Places the largest buffer first, each at the lowest offset that is free throughout its life. Returns the end."""
    live_at: dict[int, list[Buffer]] = {}
    end = start
    for buffer in sorted(ranges, key=lambda each: -each.nbytes):
        neighbours = {other for index in ranges[buffer] for other in live_at.get(index, ())}
        buffer.offset = _first_gap(sorted(neighbours, key=lambda each: each.offset), buffer.nbytes, start)
        end = max(end, _end_of(buffer))
        for index in ranges[buffer]:
            live_at.setdefault(index, []).append(buffer)
    return end


def _first_gap(occupied: Sequence[Buffer], nbytes: int, offset: int) -> int:
    for other in occupied:
        if offset + nbytes <= other.offset:
            break
        offset = max(offset, _end_of(other))
    return offset


def _end_of(buffer: Buffer) -> int:
    return buffer.offset + round_up(buffer.nbytes, ALIGNMENT)
