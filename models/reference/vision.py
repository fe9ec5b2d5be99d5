"""The reference for a vision encoder's ops, and for a whole encoder."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from luce.models.graph import Block
from luce.models.ops.vision import (
    CHANNELS,
    AxialLayout,
    AxialPositions,
    AxialRope,
    EncoderAttention,
    InterpolatedPositions,
    MergePatches,
    Merging,
    Patches,
    PatchGrid,
    patch_grid,
)
from luce.models.reference.forward import Forward, evaluate
from luce.models.reference.functions import Floats
from luce.models.reference.weights import WeightReader
from luce.models.vision.network import VisionNetwork


@dataclass(kw_only=True)
class ImageForward(Forward):
    """A pass over the patches of one image."""

    pixels: NDArray[np.uint8] = field(repr=False)
    # The rows and the columns of patches.
    grid: tuple[int, int]


def encode(network: VisionNetwork, weights: WeightReader, pixels: NDArray[np.uint8]) -> Floats:
    """Returns the embeddings of an image of [height, width, 3] bytes."""
    height, width, _ = pixels.shape
    grid = height // network.patch_size, width // network.patch_size

    def run(block: Block, x: Floats) -> Floats:
        forward = ImageForward(weights, (), values={block.input: x}, pixels=pixels, grid=grid)
        forward.run(block.ops)
        return forward[block.output]

    hidden = np.empty(0, np.float32)
    for block in network.blocks:
        hidden = run(block, hidden)
    return hidden


@evaluate.register
def grid_of_patches(op: PatchGrid, forward: ImageForward) -> Floats:
    return patch_grid(*forward.grid)


@evaluate.register
def patches(op: Patches, forward: ImageForward) -> Floats:
    rows, columns = forward.grid
    cut = forward.pixels.reshape(rows, op.size, columns, op.size, CHANNELS).transpose(0, 2, 4, 1, 3)
    values = cut.reshape(rows * columns, -1) / np.float32(127.5) - 1
    return np.pad(values, ((0, 0), (0, op.width - values.shape[1])))


@evaluate.register
def interpolated_positions(op: InterpolatedPositions, forward: ImageForward) -> Floats:
    def weights(count: int) -> Floats:
        distances = np.abs(np.linspace(0, op.side - 1, count)[:, None] - np.arange(op.side))
        linear: Floats = np.maximum(1 - distances, 0, dtype=np.float32)
        return linear

    table = forward.weights.floats(op.table).reshape(op.side, op.side, -1)
    resampled = np.einsum("yi,xj,ijc->yxc", *map(weights, forward.grid), table, optimize=True)
    result: Floats = forward[op.x] + resampled.reshape(-1, op.width)
    return result


@evaluate.register
def axial_positions(op: AxialPositions, forward: Forward) -> Floats:
    row, column = forward[op.grid][:, :2].T.astype(int)
    by_column, by_row = forward.weights.floats(op.table)
    result: Floats = forward[op.x] + by_column[column] + by_row[row]
    return result


@evaluate.register
def axial_rope(op: AxialRope, forward: Forward) -> Floats:
    row, column = forward[op.grid][:, :2].T
    quarter = op.head_dim // 4
    frequencies = op.base ** -(np.arange(quarter) / quarter)
    x = forward[op.x].reshape(len(row), -1, 4, quarter)
    # Each axis rotates two quarters of a head with each other.
    axes = [(row, 0, 2), (column, 1, 3)] if op.layout is AxialLayout.SPLIT_PAIRS else [(column, 0, 1), (row, 2, 3)]
    rotated = np.empty_like(x)
    for position, first, second in axes:
        angles = position[:, None, None] * frequencies
        rotated[:, :, first] = x[:, :, first] * np.cos(angles) - x[:, :, second] * np.sin(angles)
        rotated[:, :, second] = x[:, :, first] * np.sin(angles) + x[:, :, second] * np.cos(angles)
    return rotated.reshape(-1, op.width)


@evaluate.register
def encoder_attention(op: EncoderAttention, forward: Forward) -> Floats:
    rounded = forward.weights.as_mma_operand
    q, k, v = (rounded(forward[x]).reshape(-1, op.heads, op.head_dim).swapaxes(0, 1) for x in (op.q, op.k, op.v))
    scores = q @ k.swapaxes(1, 2) * np.float32(op.softmax_scale)
    probabilities = np.exp(scores - scores.max(axis=-1, keepdims=True))
    attended: Floats = probabilities @ v / probabilities.sum(axis=-1, keepdims=True)
    return attended.swapaxes(0, 1).reshape(-1, op.width)


@evaluate.register
def merge_patches(op: MergePatches, forward: ImageForward) -> Floats:
    (rows, columns), size = forward.grid, op.size
    x = np.pad(forward[op.x].reshape(rows, columns, -1), ((0, -rows % size), (0, -columns % size), (0, 0)))
    windows = x.reshape(len(x) // size, size, -1, size, op.x.width).swapaxes(1, 2).reshape(-1, size**2, op.x.width)
    if op.merging is Merging.AVERAGE:
        average: Floats = windows.mean(axis=1)
        return average
    return (windows.swapaxes(1, 2) if op.merging is Merging.UNFOLD else windows).reshape(-1, op.width)
