"""The mathematical functions that the ops are defined by."""

from math import erf

import numpy as np
from numpy.typing import NDArray

from luce.models.ops.attention import RopeConfig

Floats = NDArray[np.float32]


def rms_norm(x: Floats, eps: float) -> Floats:
    return l2_norm(x, eps * x.shape[-1]) * np.float32(x.shape[-1] ** 0.5)


def l2_norm(x: Floats, eps: float) -> Floats:
    length: Floats = np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + eps)
    return x / length


def softplus(x: Floats) -> Floats:
    result: Floats = np.logaddexp(0, x)
    return result


def sigmoid(x: Floats) -> Floats:
    result: Floats = np.exp(-softplus(-x))
    return result


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def squared_relu(x: Floats) -> Floats:
    return np.square(np.maximum(x, 0))


def gelu(x: Floats) -> Floats:
    result: Floats = x * (1 + np.vectorize(erf, [np.float32])(x * 0.5**0.5)) / 2
    return result


def gelu_tanh(x: Floats) -> Floats:
    return x * sigmoid(2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))


def rotate(
    x: Floats,
    rope: RopeConfig,
    frequency_factors: Floats | float = 1.0,
    first_position: int = 0,
    positions: NDArray[np.intp] | None = None,
) -> Floats:
    """Applies RoPE to `x`, whose shape is (heads, tokens, head_dim). `positions` are by [token, pair]."""
    pair, yarn = np.arange(rope.dims // 2), rope.yarn
    first, second = (2 * pair, 2 * pair + 1) if rope.interleaved else (pair, pair + len(pair))
    yarn_ramp = np.interp(pair, (yarn.first, yarn.last), (1, 1 / yarn.factor))
    frequencies = rope.base ** (-2 * pair / rope.dims) * yarn_ramp / frequency_factors
    angles = (first_position + (np.arange(x.shape[1])[:, None] if positions is None else positions)) * frequencies
    rotated = x.copy()
    rotated[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
    rotated[..., second] = x[..., first] * np.sin(angles) + x[..., second] * np.cos(angles)
    rotated[..., : rope.dims] *= yarn.magnitude
    return rotated


def round_to_fp16(x: Floats) -> Floats:
    # NumPy is ten times slower at a cast that underflows. The ULP of 0.75 in fp32 is that of fp16's subnormals.
    offset = np.float32(0.75)
    rounded: Floats = np.where(np.abs(x) < 2**-14, (x + offset) - offset, x).astype(np.float16).astype(np.float32)
    return rounded


def round_to_int8(x: Floats, block: int) -> Floats:
    """Quantizes and dequantizes. Each `block` values share the scale max|x| / 127, and ties round to even."""
    blocks = x.reshape(len(x), -1, block)
    scale = np.abs(blocks).max(axis=-1, keepdims=True) / np.float32(127)
    rounded: Floats = np.rint(blocks / np.where(scale > 0, scale, 1)) * scale
    return rounded.reshape(x.shape)
