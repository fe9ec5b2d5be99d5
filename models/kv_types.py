"""The NumPy reference of KV cache quantization. The kernels implement the same formats in templates/kv/types.h.

A quantized head first gets a randomized Hadamard rotation, which spreads outliers over its channels.
It is then quantized in groups, each with an fp16 scale.
q8_0 and q4_0 use uniform levels, and tq3_0 uses TurboQuant's codebook for normally distributed values.
"""

from math import gcd

import numpy as np
from gguf import GGMLQuantizationType, dequantize, quantize
from numpy.typing import NDArray

from luce.conf.schema.context import KvType
from luce.errors import LuceError

Floats = NDArray[np.float32]

BITS = {KvType.f16: 16, KvType.bf16: 16, KvType.q8_0: 8, KvType.q4_0: 4, KvType.tq3_0: 3}
# The Lloyd-Max codebook of a normal distribution whose standard deviation is TQ3_UNIT.
TQ3_LEVELS, TQ3_UNIT = np.array([-114, -71, -40, -13, 13, 40, 71, 114], np.float32), 53


def is_quantized(kind: KvType) -> bool:
    return BITS[kind] < 16


def head_bytes(kind: KvType, head_dim: int) -> int:
    if kind not in BITS:
        raise LuceError(f"only DeepSeek V4's compressed attention has a cache of type {kind}; choose another kv.type")
    scales = head_dim // _group_size(kind, head_dim) if is_quantized(kind) else 0
    return head_dim * BITS[kind] // 8 + 2 * scales


def as_cached(heads: Floats, kind: KvType) -> Floats:
    """Returns the values after a round trip through a KV cache of this type. The last axis is the head dimension."""
    if not is_quantized(kind):
        stored = GGMLQuantizationType[kind.upper()]
        return dequantize(quantize(heads, stored), stored)
    rotation = hadamard_rotation(heads.shape[-1])
    groups = (heads @ rotation.T).reshape(-1, _group_size(kind, heads.shape[-1]))
    levels, scales = _codebook_levels(groups) if kind is KvType.tq3_0 else _uniform_levels(groups, BITS[kind])
    restored: Floats = (levels * scales.astype(np.float16).astype(np.float32)).reshape(heads.shape) @ rotation
    return restored


def _hadamard_size(head_dim: int) -> int:
    return gcd(head_dim, 128)


def _group_size(kind: KvType, head_dim: int) -> int:
    return _hadamard_size(head_dim) if kind is KvType.tq3_0 else 32


def hadamard_rotation(head_dim: int) -> Floats:
    """Returns an orthogonal matrix: fixed pseudo-random signs, and then a block-diagonal Hadamard transform."""
    size, dims = _hadamard_size(head_dim), np.arange(head_dim)
    hadamard = (-1.0) ** np.bitwise_count(dims[:size, None] & dims[:size]) / np.sqrt(size)
    signs = (-1.0) ** ((dims * dims + dims) * 0x9E3779B1 >> 31 & 1)
    rotation: Floats = (np.kron(np.eye(head_dim // size), hadamard) * signs).astype(np.float32)
    return rotation


def _uniform_levels(groups: Floats, bits: int) -> tuple[Floats, Floats]:
    """Returns the levels and scales. The value of largest magnitude in a group maps to the most negative level."""
    zero = 1 << (bits - 1)
    lowest, highest = groups.min(axis=1, keepdims=True), groups.max(axis=1, keepdims=True)
    step = np.where(highest > -lowest, highest, lowest) / np.float32(-zero)
    return np.minimum(np.floor(groups / np.where(step, step, 1) + np.float32(0.5)), zero - 1), step


def _codebook_levels(groups: Floats) -> tuple[Floats, Floats]:
    """Returns the nearest codebook levels, and the scales that preserve each group's L2 norm."""
    norm = np.linalg.norm(groups, axis=1, keepdims=True)
    normalized = groups * (TQ3_UNIT * groups.shape[1] ** 0.5) / np.where(norm, norm, 1)
    levels = TQ3_LEVELS[np.searchsorted((TQ3_LEVELS[1:] + TQ3_LEVELS[:-1]) / 2, normalized)]
    return levels, norm / np.linalg.norm(levels, axis=1, keepdims=True)
