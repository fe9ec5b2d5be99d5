"""The host's part in Engram: it hashes a batch's n-grams, and reads their rows from the model's file.

The tables take about 200 GB, so they stay on disk, and only the page cache keeps the rows that recur.
"""

from collections import abc
from functools import partial

import numpy as np
from numpy.typing import NDArray

from luce.codegen.program import ngram_input
from luce.engine.runtime.batch import ScheduledSequence
from luce.engine.runtime.prefetch import prefetch_rows
from luce.models.network import Network
from luce.models.ngrams import NgramHasher, ngram_windows
from luce.models.ops.engram import NgramEmbed
from luce.models.reference.functions import Floats
from luce.models.reference.weights import WeightReader
from luce.models.tensor import Tensor


class PrefetchingReader(WeightReader):
    """Asks the kernel for all the rows before it touches any, so that the disk reads them in parallel.

    A plain page fault would wait for each row in turn, and would read ahead far beyond it.
    """

    def rows(self, matrix: Tensor, which: slice | list[int]) -> Floats:
        if isinstance(which, list):
            prefetch_rows(self.weights.data(matrix.name).reshape(matrix.outputs, -1), np.array(which))
        return super().rows(matrix, which)


class NgramInputs:
    """Computes those of the network's NgramEmbeds that a build takes as `inputs`."""

    def __init__(self, network: Network, inputs: abc.Container[str], reader: WeightReader) -> None:
        ops = {ngram_input(op): op for op in network.find(NgramEmbed)}
        self._ops = {name: (op, NgramHasher(op.hashing)) for name, op in ops.items() if name in inputs}
        self._reader = reader

    def of(self, batch: abc.Sequence[ScheduledSequence]) -> abc.Iterator[tuple[str, NDArray[np.float32]]]:
        """Yields each input with a row for every token. In a tree, a node's n-grams follow its ancestors."""
        for name, (op, hasher) in self._ops.items():
            windows = [ngram_windows(each.sequence.tokens, each.tokens, hasher.window, each.parents) for each in batch]
            yield name, hasher.embed(np.vstack(windows), partial(self._reader.rows, op.table))
