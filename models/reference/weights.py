"""Dequantizes a model's weights for the reference, a part at a time."""

from collections.abc import Container
from typing import Protocol

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from luce.models.ngrams import dequantize_fp8_rows
from luce.models.reference.functions import Floats, round_to_fp16, round_to_int8
from luce.models.tensor import Tensor

# At most this many weights of a matrix are held as floats at a time.
CHUNK_WEIGHTS = 2**24
SUPERBLOCK = 256


class Weights(Protocol):
    def data(self, name: str) -> NDArray[np.uint8]: ...


def dequantize_rows(stored: NDArray[np.uint8], kind: GGMLQuantizationType) -> Floats:
    """Beside the weight types, this reads the two types of lookup tables: integers, and NgramEmbed's FP8."""
    if kind is GGMLQuantizationType.I32:
        return stored.view(np.int32).astype(np.float32)
    return dequantize_fp8_rows(stored) if kind is GGMLQuantizationType.I8 else dequantize(stored, kind)


class WeightReader:
    def __init__(self, weights: Weights, *, gpu_rounding: bool = False) -> None:
        self.weights = weights
        self.gpu_rounding = gpu_rounding
        # The matrices that are requantized, as a GPU does in a long prefill if their type has super-blocks.
        self.requantized: Container[Tensor] = ()

    def floats(self, tensor: Tensor) -> Floats:
        return dequantize(self.weights.data(tensor.name), tensor.type).reshape(tensor.shape)

    def rows(self, matrix: Tensor, which: slice | list[int]) -> Floats:
        """Dequantizes some rows. The rows of stacked experts are numbered through, expert after expert."""
        stored = self.weights.data(matrix.name).reshape(matrix.size // matrix.inputs, -1)
        return dequantize_rows(stored[which], matrix.type)

    def multiply(self, x: Floats, matrix: Tensor, expert: int = 0) -> Floats:
        """Computes x @ matrix.T."""
        block, _ = GGML_QUANT_SIZES[matrix.type]
        is_quantized = block > 1
        if self.gpu_rounding:
            x = round_to_int8(x, SUPERBLOCK if block == SUPERBLOCK else 32) if is_quantized else round_to_fp16(x)
        first_row = expert * matrix.outputs
        step = CHUNK_WEIGHTS // matrix.inputs
        result = np.empty((len(x), matrix.outputs), np.float32)
        for start in range(0, matrix.outputs, step):
            end = min(start + step, matrix.outputs)
            chunk = self.rows(matrix, slice(first_row + start, first_row + end))
            if block == SUPERBLOCK and matrix in self.requantized:
                chunk = round_to_int8(chunk, SUPERBLOCK)
            result[:, start:end] = x @ (chunk if is_quantized else self.as_mma_operand(chunk)).T
        return result * self.scale_of(matrix, expert)

    def scale_of(self, matrix: Tensor, expert: int = 0) -> float:
        """Returns the factor that `floats` and `rows` leave out."""
        return float(self.floats(matrix.scale).ravel()[expert]) if matrix.scale else 1.0

    def as_mma_operand(self, x: Floats) -> Floats:
        """A GPU's tensor cores take floats as fp16."""
        return round_to_fp16(x) if self.gpu_rounding else x
