"""The self-test's weights, which are cheap to make and to multiply at any size.

A matrix repeats its first rows, so the reference multiplies only those and gathers the results.
A repeated LM head would tie thousands of logits, so it also has a few unique outlier rows, which give the top tokens.
A router repeats nothing, since its experts would tie.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from luce.conf.schema.context import KvConfig
from luce.engine.runtime.runner import Runner
from luce.models.gguf.quant_mix import is_router, is_vector
from luce.models.network import Network
from luce.models.ops.compressed_attention import SelectEntries
from luce.models.reference import Reference
from luce.models.reference.functions import Floats
from luce.models.sources.synthetic import (
    random_fp8_rows,
    random_token_tables,
    random_vector,
    random_weights,
    vector_factors,
)
from luce.models.sublayers import unit_weights
from luce.models.tensor import Tensor

# It is prime, so that no tile, head or block is a whole number of periods.
PERIOD = 61
# With these, the best token has about half of the probability even in a vocabulary of a quarter of a million.
OUTLIER_ROWS = 128
OUTLIER_GAIN = 6.0
# A tensor with shorter rows holds convolution kernels, and is small enough to be random throughout.
_MIN_PERIODIC_INPUTS = 32


@dataclass(frozen=True)
class ExtraWeights:
    """The tensors beside the network's own that get random values, such as those of a drafter's layer."""

    tensors: frozenset[Tensor] = frozenset()
    lm_head: Tensor | None = None
    # A tensor's values are multiplied by its gain. The default of 1 makes a matrix keep the variance of its input.
    gains: Mapping[Tensor, float] = field(default_factory=dict)
    # The bytes of tensors that must not be random.
    fixed: Mapping[Tensor, NDArray[np.uint8]] = field(default_factory=dict)


class PeriodicReference(Reference):
    """Makes up each tensor when it is first needed. `data` returns only the distinct rows of a matrix."""

    def __init__(self, network: Network, kv: KvConfig, extra: ExtraWeights | None = None) -> None:
        super().__init__(network, self, gpu_rounding=True, kv_types=kv.types)
        self._extra = extra or ExtraWeights()
        self._factors, self._disk_tables = vector_factors(network), network.disk_tables
        self._data = {tensor.name: data for tensor, data in self._extra.fixed.items()}
        self._data |= random_token_tables(np.random.default_rng(0), network)
        # With head weights of zero, all of an indexer's scores tie exactly, so no rounding can change its selection.
        silenced = (tensor for op in network.find(SelectEntries) for tensor in op.head_weights.weights)
        self._data |= {tensor.name: np.zeros(PERIOD * tensor.nbytes // tensor.outputs, np.uint8) for tensor in silenced}

    def data(self, name: str) -> NDArray[np.uint8]:
        return self._data[name]

    def file_data(self, tensor: Tensor, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Returns all of the tensor's bytes, as a GGUF would hold them. A repeated matrix is written to `buffer`."""
        distinct = self._distinct(tensor)
        if distinct is tensor:
            return self.data(tensor.name)
        rows = self.data(tensor.name).reshape(distinct.shape[0], -1)
        # In its default mode, `take` would copy through a buffer of its own.
        rows.take(self._row_map(tensor), axis=0, out=buffer.reshape(-1, rows.shape[1]), mode="clip")
        return buffer

    def outlier_rows(self, matrix: Tensor) -> list[int]:
        if matrix not in (self.network.lm_head_weight, self._extra.lm_head):
            return []
        count = min(OUTLIER_ROWS, matrix.outputs // 2)
        rows: list[int] = np.random.default_rng(0).choice(matrix.outputs, count, replace=False).tolist()
        return rows

    def floats(self, tensor: Tensor) -> Floats:
        distinct = self._distinct(tensor)
        values = super().floats(distinct)
        return values if distinct is tensor else values[self._row_map(tensor)].reshape(tensor.shape)

    def rows(self, matrix: Tensor, which: slice | list[int]) -> Floats:
        """A slice comes from `multiply`, and so already refers to the distinct rows."""
        if isinstance(which, slice):
            return super().rows(matrix, which)
        if matrix in self._disk_tables:  # A map of its hundreds of millions of rows would not fit.
            return super().rows(self._distinct(matrix), [row % PERIOD for row in which])
        return super().rows(self._distinct(matrix), self._row_map(matrix)[which].tolist())

    def multiply(self, x: Floats, matrix: Tensor, expert: int = 0) -> Floats:
        distinct = self._distinct(matrix)
        if distinct is matrix:
            return super().multiply(x, matrix, expert)
        rows = self._row_map(matrix, expert * matrix.outputs, matrix.outputs)
        return super().multiply(x, distinct).take(rows, axis=1) * self.scale_of(matrix, expert)

    def _is_periodic(self, tensor: Tensor) -> bool:
        is_matrix = not is_vector(tensor) and tensor.inputs >= _MIN_PERIODIC_INPUTS
        return is_matrix and not is_router(tensor) and tensor not in self._extra.fixed

    def _row_map(self, matrix: Tensor, first: int = 0, count: int | None = None) -> NDArray[np.int64]:
        """Returns which of the distinct rows each row is. The rows of stacked experts are numbered through."""
        rows = np.arange(first, first + (count or matrix.size // matrix.inputs))
        if self._is_periodic(matrix):
            outliers = self.outlier_rows(matrix)
            rows %= PERIOD
            rows[outliers] = PERIOD + np.arange(len(outliers))
        return rows

    def _distinct(self, tensor: Tensor) -> Tensor:
        """Makes up the tensor's distinct rows if they are new, and returns the tensor that describes them."""
        is_periodic, outliers = self._is_periodic(tensor), len(self.outlier_rows(tensor))
        if tensor.name not in self._data:
            self._data[tensor.name] = self._random(tensor, is_periodic, outliers)
        return replace(tensor, shape=(PERIOD + outliers, tensor.inputs), scale=None) if is_periodic else tensor

    def _random(self, tensor: Tensor, is_periodic: bool, outliers: int) -> NDArray[np.uint8]:
        rng = np.random.default_rng(list(tensor.name.encode()))
        gain = self._extra.gains.get(tensor, 1.0)
        if is_vector(tensor):
            return random_vector(rng, tensor, gain * self._factors.get(tensor.name, 1.0))
        if tensor.type is GGMLQuantizationType.I8:
            return random_fp8_rows(rng, PERIOD, tensor.inputs)
        deviation = gain * (1.0 if tensor in self._disk_tables else tensor.inputs**-0.5)
        parts = [random_weights(rng, tensor.type, PERIOD * tensor.inputs if is_periodic else tensor.size, deviation)]
        if is_periodic and outliers:
            parts.append(random_weights(rng, tensor.type, outliers * tensor.inputs, OUTLIER_GAIN * deviation))
        return np.concatenate(parts)


class WeightLoader:
    """Keeps random values in one set of tensors at a time. All others make their sublayer pass its input on."""

    def __init__(self, runner: Runner, network: Network) -> None:
        self._runner = runner
        self._in_build = {entry.name for entry in runner.manifest.tensors}
        self._ones = {tensor: data for block in network.blocks for tensor, data in unit_weights(block).items()}
        self._random: frozenset[Tensor] = frozenset()
        # Page faults cost more than filling a matrix does, so the tensors share one buffer.
        self._buffer = np.empty(max(entry.file_bytes for entry in runner.manifest.tensors), np.uint8)
        for tensor, data in self._ones.items():
            runner.load_tensor(tensor.name, data)

    def load(self, reference: PeriodicReference, tensors: frozenset[Tensor]) -> None:
        tensors = frozenset(tensor for tensor in tensors if tensor.name in self._in_build)
        for tensor in self._random - tensors:
            data = self._ones[tensor] if tensor in self._ones else np.zeros(tensor.nbytes, np.uint8)
            self._runner.load_tensor(tensor.name, data)
        for tensor in tensors - self._random:
            # Expert offload keeps the bytes that it is given.
            is_kept = self._runner.experts and tensor.matrices > 1
            buffer = np.empty(tensor.nbytes, np.uint8) if is_kept else self._buffer[: tensor.nbytes]
            self._runner.load_tensor(tensor.name, reference.file_data(tensor, buffer))
        self._random = tensors
        self._runner.use_ngram_tables(reference.network, reference)
