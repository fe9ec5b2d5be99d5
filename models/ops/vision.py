"""The ops of a vision encoder. Its tokens are the patches of one image, in raster order."""

from enum import StrEnum, auto

import numpy as np
from numpy.typing import NDArray

from luce.models.graph import Value, op
from luce.models.tensor import Tensor

CHANNELS = 3


@op
class PatchGrid(Value):
    """Gives each patch its row and its column, and then the rows and the columns of the whole image."""

    def output_width(self) -> int:
        return 4


def patch_grid(rows: int, columns: int) -> NDArray[np.float32]:
    """Returns the value of PatchGrid, which the host computes."""
    grid = np.full((rows * columns, 4), (0, 0, rows, columns), np.float32)
    grid[:, 0], grid[:, 1] = np.divmod(np.arange(rows * columns), columns)
    return grid


@op
class Patches(Value):
    """Gives each patch its pixels as (channel, y, x), mapped to [-1, 1]. Zeros pad them to `padded_width`."""

    grid: Value
    size: int
    padded_width: int

    def output_width(self) -> int:
        assert self.padded_width >= CHANNELS * self.size**2
        return self.padded_width


@op
class InterpolatedPositions(Value):
    """Adds position embeddings that were learned for `side` x `side` patches.

    They are resampled bilinearly to the image's grid, with aligned corners.
    """

    x: Value
    grid: Value
    table: Tensor
    side: int


@op
class AxialPositions(Value):
    """Adds an embedding of the patch's column, and one of its row. `table` is (2, positions, width), in that order."""

    x: Value
    grid: Value
    table: Tensor
    positions: int


class AxialLayout(StrEnum):
    # Pair j is (j, j + head_dim / 2). The first half of the pairs follow the row, and the others the column.
    SPLIT_PAIRS = auto()
    # Each half of a head is a GPT-NeoX RoPE of its own. The first follows the column, and the second the row.
    SPLIT_HEAD = auto()


@op
class AxialRope(Value):
    """Applies two-dimensional RoPE to each head. Each axis has head_dim / 4 pairs, with the same frequencies."""

    x: Value
    grid: Value
    head_dim: int
    base: float
    layout: AxialLayout


@op
class EncoderAttention(Value):
    """Multi-head attention in which every token sees every other. It has no mask and no KV cache."""

    q: Value
    k: Value
    v: Value
    head_dim: int
    # Multiplies the scores. The default is 1 / sqrt(head_dim).
    scale: float | None = None

    def output_width(self) -> int:
        assert self.q.width == self.k.width == self.v.width
        return self.q.width

    @property
    def heads(self) -> int:
        return self.width // self.head_dim

    @property
    def softmax_scale(self) -> float:
        return float(self.scale or self.head_dim**-0.5)


class Merging(StrEnum):
    # As (y, x, column), which is a pixel shuffle.
    CONCATENATE = auto()
    # As (column, y, x), which is PyTorch's unfold.
    UNFOLD = auto()
    AVERAGE = auto()


@op
class MergePatches(Value):
    """Makes one token of each `size` x `size` patches, so its result has fewer tokens than `x`.

    Patches beyond the image's edge count as zeros.
    """

    x: Value
    grid: Value
    size: int
    merging: Merging

    def output_width(self) -> int:
        return self.x.width if self.merging is Merging.AVERAGE else self.size**2 * self.x.width
