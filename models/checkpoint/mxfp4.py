"""A checkpoint's MXFP4 matrices, which import without being quantized again.

A matrix `name` is stored as `name_blocks`, with 32 E2M1 codes in each 16 bytes, and `name_scales`, with an E8M0
exponent for each block.
"""

import numpy as np
from numpy.typing import NDArray

BLOCK = 32
CODES_SUFFIX, SCALES_SUFFIX = "_blocks", "_scales"
Bytes = NDArray[np.uint8]


def stored_shapes(name: str, shape: tuple[int, ...]) -> list[tuple[str, tuple[int, ...]]]:
    """Returns the names and shapes of the codes and of the scales."""
    blocks = (*shape[:-1], shape[-1] // BLOCK)
    return [(name + CODES_SUFFIX, (*blocks, BLOCK // 2)), (name + SCALES_SUFFIX, blocks)]


def gguf_blocks(codes: Bytes, scales: Bytes) -> Bytes:
    """A checkpoint's byte i has the codes 2i and 2i + 1. GGUF's has i and i + 16, and follows the block's scale."""
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, 2, BLOCK // 2)
    blocks: Bytes = np.concatenate([scales[..., None], nibbles[..., 0, :] | nibbles[..., 1, :] << 4], axis=-1)
    return blocks
