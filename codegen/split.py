"""Cuts a program between layers, into one program for each device of a pipeline.

Whatever values are live at a cut cross it: the residual stream, a drafter's features, or per-layer embeddings.
They lie side by side in one export of the part before the cut, and in one input of the part after it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from luce.codegen.fusion.columns import copy_side_by_side
from luce.codegen.portable import CacheContents, Portable, Scratch
from luce.codegen.program import BODY, LINK_INPUT, LINK_OUTPUT, LinkValue, Program, Stage
from luce.conf.schema.context import KvConfig
from luce.errors import LuceError
from luce.models.graph import Dtype, Input, Value, schedule
from luce.models.ops.columns import View
from luce.models.ops.compressed_attention import SelectEntries, StoredRows, StoredSelection


class LayerGraph:
    """A program's ops by layer. Cut N lies before layer N.

    The embedding counts as a part of the first layer. The head, and all that optimizations add, count as the last.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.layers = program, len(program.layer_outputs)
        ends = set(program.layer_outputs)
        roots = [root for stage in program.stages.values() for root in stage.roots]
        # An input belongs to no layer, since the host writes it to each build that reads it.
        self.layer_of: dict[Value, int] = {}
        layer = 0
        for value in schedule([*program.layer_outputs, *roots]):
            if not isinstance(value, Input):
                self.layer_of[value] = layer
            layer = min(layer + (value in ends), self.layers - 1)
        self._last_use = {value: layer for user, layer in self.layer_of.items() for value in user.inputs.values()}
        self._last_use |= dict.fromkeys(roots, self.layers - 1)

    def live_at(self, cut: int) -> list[Value]:
        return [value for value, layer in self.layer_of.items() if layer < cut <= self._last_use.get(value, -1)]

    def ops_in(self, layers: range) -> list[Value]:
        return [value for value, layer in self.layer_of.items() if layer in layers]

    def legal_cuts(self) -> list[int]:
        """No cut may separate ops that share memory, such as a KV cache. Only floats can cross a cut."""
        illegal: set[int] = set()
        first_user: dict[tuple[str, str], int] = {}
        for value, layer in self.layer_of.items():
            if isinstance(value, SelectEntries) and value.name:  # a later layer reads the latest selection of a name
                first_user["selection", value.name] = layer
            for name in _shared_memory(value):
                illegal.update(range(first_user.setdefault(name, layer) + 1, layer + 1))
            if value.dtype is not Dtype.FLOAT or not value.width:
                illegal.update(range(layer + 1, self._last_use.get(value, layer) + 1))
        return [cut for cut in range(1, self.layers) if cut not in illegal]

    def require_valid(self, ranges: Sequence[range]) -> None:
        if ranges[-1].stop != self.layers:
            cause = f"split.layers adds up to {ranges[-1].stop}, and the model has {self.layers} layers"
            raise LuceError(f"{cause}; correct it, or leave it out to have it planned")
        legal = self.legal_cuts()
        for layers in ranges[1:]:
            if layers.start not in legal:
                allowed = f"it can be cut after {', '.join(map(str, legal))}" if legal else "it cannot be split"
                cause = f"split.layers cuts the model after {layers.start} layers"
                raise LuceError(f"{cause}, but layers on both sides share a cache; {allowed}")

    def part(self, layers: range) -> Program:
        """Returns the program of these layers. The last part also has the head, and every other stage."""
        whole = self.program
        link, received = receive(self.live_at(layers.start))
        copies = copy_ops(self.ops_in(layers), received)
        # A part reads its link first and writes it last, so a pass that is suspended between layers needs none of it.
        body = Stage(list(received.values()))
        stages = {BODY: body}
        if layers.stop < self.layers:
            sent = [LinkValue(copies[value]) for value in self.live_at(layers.stop)]
            body.effects += sent
            body.exports[LINK_OUTPUT] = copy_side_by_side(sent)
        else:
            stages = {name: _copy_stage(stage, copies) for name, stage in whole.stages.items()}
            stages[BODY].effects[:0] = body.effects
        used = set(schedule(root for stage in stages.values() for root in stage.roots))
        weights = {tensor for value in used for tensor in value.weights}
        inputs = {**whole.inputs, LINK_INPUT: link}
        return replace(
            whole,
            network=replace(whole.network, layers=whole.network.layers[layers.start : layers.stop]),
            stages=stages,
            layer_outputs=[copies[value] for value in whole.layer_outputs[layers.start : layers.stop]],
            inputs={name: value for name, value in inputs.items() if value in used},
            weight_groups={tensor: group for tensor, group in whole.weight_groups.items() if tensor in weights},
            # Every part numbers its pages alike, and pooled slots would take a different number of them in each.
            pools_slots=False,
        )


def receive(values: Sequence[Value]) -> tuple[Input, dict[Value, Value]]:
    """Returns an input that has these values side by side, and the ops that copy each of them out of it."""
    link = Input(sum(value.width for value in values))
    offsets = accumulate((value.width for value in values), initial=0)
    views = (View(link, offset, value.width) for value, offset in zip(values, offsets, strict=False))
    return link, {value: copy_side_by_side([view]) for value, view in zip(values, views, strict=True)}


def copy_ops(ops: Iterable[Value], replaced: Mapping[Value, Value]) -> dict[Value, Value]:
    """Maps each op to a copy that reads the `replaced` values. The result includes those."""
    copies = dict(replaced)
    for value in ops:
        copies[value] = value.with_inputs({name: copies.get(source, source) for name, source in value.inputs.items()})
    return copies


def _copy_stage(stage: Stage, copies: Mapping[Value, Value]) -> Stage:
    exports = {name: copies[value] for name, value in stage.exports.items()}
    return replace(stage, effects=[copies[value] for value in stage.effects], exports=exports)


def _shared_memory(value: Value) -> Iterator[tuple[str, str]]:
    """Yields the kind and the name of each piece of memory through which the op depends on another."""
    yield from (("cache", cache.name) for cache in value.caches(KvConfig().types) if cache.shared)
    if isinstance(value, StoredRows) and value.cache.name:
        yield "cache", value.cache.name
    elif isinstance(value, StoredSelection):
        yield "selection", value.name
    elif isinstance(value, Portable):
        for operand in value.operands.values():
            if isinstance(operand, Scratch):
                yield "scratch", operand.name
            elif isinstance(operand, CacheContents):
                yield "cache", operand.cache.name
