"""The FP8 and FP4 formats that DeepSeek V4's caches were trained with. templates/kv/rows.h has the kernels' side."""

from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# A block of zeros still needs a scale. These are the smallest power of two, and the smallest E4M3 value.
MIN_POWER_SCALE, MIN_E4M3_SCALE = 2.0**-22, 2.0**-9


class Minifloat(StrEnum):
    E4M3 = auto()
    E2M1 = auto()


@dataclass(frozen=True)
class _Encoding:
    bits: int
    mantissa_bits: int
    # The exponent of the smallest normal value.
    min_exponent: int
    largest: float


_ENCODINGS = {Minifloat.E4M3: _Encoding(8, 3, -6, 448.0), Minifloat.E2M1: _Encoding(4, 1, 0, 6.0)}


@dataclass(frozen=True)
class BlockFormat:
    """Each `block` values of a row are minifloats that share a scale of one byte.

    The scale is the block's largest magnitude over the element's, rounded up to a power of two, as in MXFP4.
    With `e4m3_scales` it is rounded to the nearest E4M3 instead, as in NVFP4.
    """

    element: Minifloat
    block: int
    e4m3_scales: bool = False
    # So many channels at the end of a row stay in fp16.
    fp16_channels: int = 0
    # Whether the row first passes an orthonormal Hadamard transform of its whole length.
    hadamard: bool = False

    @property
    def bits(self) -> int:
        return _ENCODINGS[self.element].bits

    def row_bytes(self, size: int) -> int:
        """A row has its fp16 channels, its codes and its scales, and is padded to the widest load of those."""
        coded, alignment = size - self.fp16_channels, 16 if self.fp16_channels else 8
        nbytes = 2 * self.fp16_channels + coded * self.bits // 8 + coded // self.block
        return -(-nbytes // alignment) * alignment

    def round_trip(self, rows: Floats) -> Floats:
        """Returns the values that the format holds of the last axis. A Hadamard transform is not undone."""
        size = rows.shape[-1]
        if self.hadamard:
            dims = np.arange(size)
            rows = rows @ ((-1.0) ** np.bitwise_count(dims[:, None] & dims) / np.sqrt(size)).astype(np.float32)
        coded = size - self.fp16_channels
        blocks = rows[..., :coded].reshape(-1, self.block)
        scales = self._scales(np.abs(blocks).max(axis=1, keepdims=True))
        result = rows.astype(np.float16).astype(np.float32)
        result[..., :coded] = (round_to(self.element, blocks / scales) * scales).reshape(*rows.shape[:-1], coded)
        return result

    def _scales(self, largest: Floats) -> Floats:
        exact = largest / np.float32(_ENCODINGS[self.element].largest)
        if self.e4m3_scales:
            return round_to(Minifloat.E4M3, np.maximum(exact, MIN_E4M3_SCALE))
        fraction, exponent = np.frexp(np.maximum(exact, MIN_POWER_SCALE))
        powers: Floats = np.ldexp(np.float32(1), exponent - (fraction == 0.5))
        return powers


def round_to(element: Minifloat, x: Floats) -> Floats:
    """Rounds to the nearest value, with ties to even, and saturates."""
    encoding = _ENCODINGS[element]
    x = np.clip(x, -encoding.largest, encoding.largest)
    exponent = np.maximum(np.frexp(x)[1] - 1, encoding.min_exponent)
    step = np.ldexp(np.float32(1), exponent - encoding.mantissa_bits)
    rounded: Floats = np.rint(x / step) * step
    return rounded
