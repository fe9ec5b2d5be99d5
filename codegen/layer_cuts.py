"""Finds where a forward pass can be suspended between layers, and which buffers must be saved there.

A cut is a position among the body's calls, so a pass in parts runs the same kernels as a whole one.
What is live at a cut follows from the dataflow, so it covers a drafter's features and per-layer embeddings too.
"""

from collections.abc import Iterator, Sequence

from luce.codegen.liveness import live_ranges
from luce.codegen.manifest import EXPERT_USAGE
from luce.codegen.plan import SCRATCH, Buffer, LayerCut, Plan
from luce.codegen.program import BODY
from luce.models.network import Layer
from luce.models.tensor import Tensor


def layer_cuts(plan: Plan, layers: Sequence[Layer]) -> list[LayerCut]:
    """Returns a cut before each of the layers that the plan runs, and one at the body's end."""
    body = plan.stages[BODY]
    spans = _live_spans(plan)
    between = [
        LayerCut(call, tuple(buffer for buffer, span in spans if call in span))
        for call in list(_layer_starts(plan, layers))[1:]
    ]
    return [LayerCut(0), *between, LayerCut(len(body))]


def _layer_starts(plan: Plan, layers: Sequence[Layer]) -> Iterator[int]:
    """A layer starts at the first call that reads one of its weights. A shared weight belongs to its first layer."""
    layer_of: dict[Tensor, int] = {}
    for index, layer in reversed(list(enumerate(layers))):
        layer_of |= {tensor: index for sublayer in layer.sublayers for tensor in sublayer.weights}
    by_buffer = {placement.buffer: layer_of.get(placement.tensor, -1) for placement in plan.placements}
    reached = -1
    for position, call in enumerate(plan.stages[BODY]):
        if (latest := max((by_buffer.get(buffer, -1) for buffer in call.reads), default=-1)) > reached:
            reached = latest
            yield position


def _live_spans(plan: Plan) -> list[tuple[Buffer, range]]:
    """Pairs scratch buffers with the positions of the calls before which they hold something that the pass needs."""
    calls = plan.forward_calls
    spans = [(buffer, range(used.start + 1, used.stop)) for buffer, used in live_ranges(calls).items()]
    spans = [(buffer, range(span.stop) if buffer.is_prewritten else span) for buffer, span in spans]
    exported = {export.buffer for export in plan.exports.values()}
    # These two kinds outlast a pass, so restoring them would undo the passes in between.
    lasting = {*plan.counters, *(export.buffer for name, export in plan.exports.items() if name == EXPERT_USAGE)}
    last_use: dict[Buffer, int] = {}
    for position, call in enumerate(calls):
        for buffer in dict.fromkeys(pointer.whole for pointer in call.pointers if pointer):
            if buffer.region != SCRATCH or buffer.transient or buffer in lasting:
                continue
            is_host_input = buffer in exported and buffer not in call.writes
            if buffer in last_use and (buffer in call.reads or buffer in exported):
                spans.append((buffer, range(last_use[buffer] + 1, position + 1)))
            elif is_host_input:
                spans.append((buffer, range(position + 1)))
            last_use[buffer] = position
    results = exported & {buffer for call in calls for buffer in call.writes}
    return spans + [(buffer, range(last + 1, len(calls))) for buffer, last in last_use.items() if buffer in results]
