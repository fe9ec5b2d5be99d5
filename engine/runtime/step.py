"""The `luce_step` that carries draft trees to a build, and their results back."""

from array import array
from collections import abc
from struct import Struct

import numpy as np
from numpy.typing import NDArray

from luce.engine.runtime.library import MAX_STOPS, STEP, TREE
from luce.engine.speculation.trees import TreeInput, TreeResult

_NO_STOPS = (-1,) * MAX_STOPS
# The start of luce_tree: its fields `inputs`, `stop_ids` and `lookup_count`.
_INPUTS = Struct(f"=5i2fi{MAX_STOPS}ii")
_COUNTS = Struct("=3i")


class _TreeView:
    """The fields of one `luce_tree`. A memoryview is several times faster to index than a NumPy record."""

    def __init__(self, trees: NDArray[np.void], index: int) -> None:
        self.whole = trees[index : index + 1].view(np.uint8).data
        self.lookup_ids, self.lookup_probabilities, self.counts = (
            trees[name][index].data for name in ("lookup_ids", "lookup_probabilities", "counts")
        )
        self.probabilities, self.token_ids, self.parents, self.output_ids = (
            trees[name][index].data for name in ("probabilities", "token_ids", "parents", "output_ids")
        )


class StepWriter:
    """Fills one `luce_step` for step after step, in buffers that never move."""

    def __init__(self, slots: int) -> None:
        self._trees = np.zeros(slots, TREE)
        self._views = [_TreeView(self._trees, index) for index in range(slots)]
        self._trees_address = self._trees.ctypes.data
        step = np.zeros(STEP.size, np.uint8)
        self._step, self.address = step.data, step.ctypes.data

    def write(self, trees: abc.Sequence[TreeInput], blocks: int, batch: int, *, verify: bool) -> None:
        """`blocks` and `batch` are the addresses of `luce_batch` structs. `blocks` is 0 when nothing is drafted."""
        block_offset = 0
        for index, tree in enumerate(trees):
            view, (tokens, probabilities) = self._views[index], tree.continuation
            stops = (*tree.stops, *_NO_STOPS)[:MAX_STOPS]
            offset = block_offset if tree.block else -1
            _INPUTS.pack_into(view.whole, 0, offset, *tree.limits, tree.forced_length, *stops, len(tokens))
            if tokens:
                view.lookup_ids[: len(tokens)] = array("i", tokens)
                view.lookup_probabilities[: len(tokens)] = array("f", probabilities)
            _COUNTS.pack_into(view.counts, 0, 0, 0, 0)
            block_offset += len(tree.block or ())
        STEP.pack_into(self._step, 0, blocks, batch, self._trees_address, verify)

    def result(self, index: int) -> TreeResult:
        view = self._views[index]
        kept, found, accepted = view.counts
        return TreeResult(
            view.output_ids[:accepted].tolist(),
            view.token_ids[:kept].tolist(),
            view.parents[:kept].tolist(),
            view.probabilities[1:found].tolist(),
        )
