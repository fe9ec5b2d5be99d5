"""Every op in plain NumPy: slow, and the measure of what a back end must compute."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize
from numpy.typing import NDArray

from luce.conf.context_schema import KvType
from luce.models.kv_types import as_cached
from luce.models.ops import Attention, DeltaNet, Embed, Network, Norm, Op, Product, Rope, SwiGlu, Tensor

Floats = NDArray[np.float32]
Values = dict[str, Floats]

# How many weights of a matrix are held as floats at a time.
SLAB = 2**24


class Weights(Protocol):
    def data(self, name: str) -> NDArray[np.uint8]: ...


class Reference:
    """Runs one chain of tokens from an empty state, in float32.

    With `gpu_rounding`, the inputs of products and of attention are first rounded as the GPU kernels round them.
    With `kv_types`, keys and values lose what a cache of those types loses.
    """

    def __init__(
        self,
        network: Network,
        weights: Weights,
        *,
        gpu_rounding: bool = False,
        kv_types: tuple[KvType, KvType] | None = None,
    ) -> None:
        self.kv_types = kv_types
        self.network = network
        self.weights = weights
        self.gpu_rounding = gpu_rounding

    def logits(self, tokens: Sequence[int], positions: Sequence[int] | None = None) -> Floats:
        """One row for each token, or for those at `positions`."""
        values: Values = {}
        for op in self.network.body:
            values[op.out.name] = self.apply(op, values, tokens)
        if positions is not None:
            values = {name: rows[list(positions)] for name, rows in values.items()}
        for op in self.network.head:
            values[op.out.name] = self.apply(op, values, tokens)
        return values[self.network.head[1].out.name]

    def apply(self, op: Op, values: Values, tokens: Sequence[int]) -> Floats:
        """The op's output. A Norm with a branch also updates its input in `values`."""
        match op:
            case Embed():
                return self.rows(op.table, list(tokens))
            case Norm():
                if op.branch:
                    values[op.x.name] = values[op.x.name] + values[op.branch.name]
                return rms(values[op.x.name], op.eps) * self.floats(op.weight)
            case Product():
                return np.hstack([self.multiply(values[op.x.name], matrix) for matrix in op.weights])
            case SwiGlu():
                gate, up = np.hsplit(values[op.x.name], 2)
                return silu(gate) * up
            case Attention():
                return self.attention(op, values[op.x.name])
            case DeltaNet():
                return self.delta_net(op, values[op.x.name])

    def floats(self, tensor: Tensor) -> Floats:
        return dequantize(self.weights.data(tensor.name), tensor.type).reshape(tensor.shape)

    def rows(self, matrix: Tensor, which: slice | list[int]) -> Floats:
        return dequantize(self.weights.data(matrix.name).reshape(matrix.shape[0], -1)[which], matrix.type)

    def multiply(self, x: Floats, matrix: Tensor) -> Floats:
        """x @ matrix.T"""
        block, _ = GGML_QUANT_SIZES[matrix.type]
        if self.gpu_rounding:
            x = round_to_half(x) if block == 1 else round_to_int8(x, block)
        outputs, inputs = matrix.shape
        result, step = np.empty((len(x), outputs), np.float32), SLAB // inputs
        for start in range(0, outputs, step):
            slab = self.rows(matrix, slice(start, start + step))
            result[:, start : start + step] = x @ (self._half(slab) if block == 1 else slab).T
        return result

    def attention(self, op: Attention, x: Floats) -> Floats:
        heads = x.reshape(len(x), -1, op.head_dim).swapaxes(0, 1)
        q, k, v = np.split(heads, [-2 * op.kv_heads, -op.kv_heads])
        q, gate = (q[0::2], sigmoid(q[1::2])) if op.gated else (q, np.float32(1))
        if op.q_norm:
            q = rms(q, op.eps) * self.floats(op.q_norm)
        if op.k_norm:
            k = rms(k, op.eps) * self.floats(op.k_norm)
        q, k = rotate(q, op.rope), rotate(k, op.rope)
        if self.kv_types:
            k, v = map(as_cached, (k, v), self.kv_types)
        q, k, v = map(self._half, (q, k, v))

        result, causal = np.empty_like(q), np.tri(len(x), dtype=bool)
        for head in range(op.heads):
            shared = head // (op.heads // op.kv_heads)
            scores = np.where(causal, q[head] @ k[shared].T * op.head_dim**-0.5, -np.inf)
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            result[head] = self._half(weights) @ v[shared] / weights.sum(axis=1, keepdims=True)
        return (result * gate).swapaxes(0, 1).reshape(len(x), -1)

    def delta_net(self, op: DeltaNet, x: Floats) -> Floats:
        mixed, z, beta, alpha = np.hsplit(x, [op.channels, -2 * op.value_heads, -op.value_heads])
        history, taps = np.pad(mixed, [(op.taps - 1, 0), (0, 0)]), self.floats(op.conv)
        convolved = np.sum([history[tap : tap + len(x)] * taps[:, tap] for tap in range(op.taps)], axis=0)
        heads = silu(convolved).reshape(len(x), -1, op.head_dim)
        q, k, v = np.split(heads, [op.key_heads, 2 * op.key_heads], axis=1)
        key_head = np.arange(op.value_heads) % op.key_heads
        q, k = unit(q, op.eps)[:, key_head] * op.head_dim**-0.5, unit(k, op.eps)[:, key_head]
        kept = np.exp(self.floats(op.decay) * np.logaddexp(0, alpha + self.floats(op.step_bias)))
        strength = sigmoid(beta)

        state = np.zeros((op.value_heads, op.head_dim, op.head_dim), np.float32)  # head, key, value
        recalled = np.empty_like(v)
        for t in range(len(x)):
            state *= kept[t, :, None, None]
            correction = strength[t, :, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
            state += k[t, :, :, None] * correction[:, None, :]
            recalled[t] = np.einsum("hkv,hk->hv", state, q[t])
        return (rms(recalled, op.eps) * self.floats(op.norm)).reshape(len(x), -1) * silu(z)

    def _half(self, x: Floats) -> Floats:
        return round_to_half(x) if self.gpu_rounding else x


def rms(x: Floats, eps: float) -> Floats:
    return unit(x, eps * x.shape[-1]) * np.float32(x.shape[-1] ** 0.5)


def unit(x: Floats, eps: float) -> Floats:
    length: Floats = np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + eps)
    return x / length


def sigmoid(x: Floats) -> Floats:
    result: Floats = np.exp(-np.logaddexp(0, -x))
    return result


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def rotate(x: Floats, rope: Rope) -> Floats:
    """x is (heads, positions, head_dim)."""
    pair = np.arange(rope.dims // 2)
    first, second = (2 * pair, 2 * pair + 1) if rope.adjacent else (pair, pair + len(pair))
    angles = np.outer(np.arange(x.shape[1]), rope.base ** (-2 * pair / rope.dims))
    turned = x.copy()
    turned[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
    turned[..., second] = x[..., first] * np.sin(angles) + x[..., second] * np.cos(angles)
    return turned


def round_to_half(x: Floats) -> Floats:
    return x.astype(np.float16).astype(np.float32)


def round_to_int8(x: Floats, block: int) -> Floats:
    """Each `block` values share the scale max|x| / 127; ties go to the even integer."""
    blocks = x.reshape(len(x), -1, block)
    scale = np.abs(blocks).max(axis=-1, keepdims=True) / np.float32(127)
    rounded: Floats = np.rint(blocks / np.where(scale > 0, scale, 1)) * scale
    return rounded.reshape(x.shape)
