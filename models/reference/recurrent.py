"""The reference for the ops that keep a state. Gated DeltaNet and Mamba-2 are recurrences over single tokens."""

import numpy as np

from luce.models.ops.delta_net import GatedDeltaNet
from luce.models.ops.mamba import Mamba2
from luce.models.ops.short_conv import GatedShortConv
from luce.models.reference.forward import Forward, evaluate
from luce.models.reference.functions import Floats, l2_norm, rms_norm, sigmoid, silu, softplus


@evaluate.register
def gated_delta_net(op: GatedDeltaNet, forward: Forward) -> Floats:
    floats = forward.weights.floats
    tokens = len(forward[op.qkv])
    heads = silu(_causal_conv(forward[op.qkv], floats(op.conv_weight))).reshape(tokens, -1, op.head_dim)
    q, k, v = np.split(heads, [op.key_heads, 2 * op.key_heads], axis=1)
    value_head = np.arange(op.value_heads)
    key_head = value_head * op.key_heads // op.value_heads if op.grouped_heads else value_head % op.key_heads
    q = l2_norm(q, op.eps)[:, key_head] * op.head_dim**-0.5
    k = l2_norm(k, op.eps)[:, key_head]
    decay = np.exp(floats(op.decay) * softplus(forward[op.alpha] + floats(op.dt_bias)))
    beta = sigmoid(forward[op.beta])

    state = np.zeros((op.value_heads, op.head_dim, op.head_dim), np.float32)  # head, key, value
    outputs = np.empty_like(v)
    for t in range(tokens):
        state *= decay[t, :, None, None]
        delta = beta[t, :, None] * (v[t] - (k[t, :, None] @ state)[:, 0])
        state += k[t, :, :, None] * delta[:, None, :]
        outputs[t] = (q[t, :, None] @ state)[:, 0]
    normed = rms_norm(outputs, op.eps) * floats(op.norm_weight)
    return normed.reshape(tokens, -1) * silu(forward[op.z])


@evaluate.register
def mamba2(op: Mamba2, forward: Forward) -> Floats:
    floats = forward.weights.floats
    tokens = len(forward[op.xbc])
    convolved = silu(_causal_conv(forward[op.xbc], floats(op.conv_weight)) + floats(op.conv_bias))
    x = convolved[:, : op.width].reshape(tokens, op.heads, -1)
    b_and_c = convolved[:, op.width :].reshape(tokens, 2, op.groups, op.state_size)
    b, c = b_and_c.repeat(op.heads // op.groups, axis=2).swapaxes(0, 1)
    step = softplus(forward[op.dt] + floats(op.dt_bias))
    decay = np.exp(floats(op.decay).ravel() * step)

    state = np.zeros((op.heads, op.state_size, x.shape[-1]), np.float32)
    y = floats(op.skip).reshape(-1, 1) * x
    for t in range(tokens):
        state *= decay[t, :, None, None]
        state += b[t, :, :, None] * (step[t, :, None] * x[t])[:, None, :]
        y[t] += (c[t, :, None] @ state)[:, 0]
    gated = y.reshape(tokens, -1) * silu(forward[op.z])
    normed = rms_norm(gated.reshape(tokens, op.groups, -1), op.eps) * floats(op.norm_weight)
    return normed.reshape(tokens, -1)


@evaluate.register
def gated_short_conv(op: GatedShortConv, forward: Forward) -> Floats:
    convolved = _causal_conv(forward[op.input_gate] * forward[op.x], forward.weights.floats(op.weight))
    result: Floats = forward[op.output_gate] * convolved
    return result


def _causal_conv(x: Floats, weight: Floats) -> Floats:
    """`weight` is (channels, kernel size), and its last column multiplies the current token."""
    kernel = weight.shape[1]
    padded = np.pad(x, [(kernel - 1, 0), (0, 0)])
    result: Floats = np.sum([padded[tap : tap + len(x)] * weight[:, tap] for tap in range(kernel)], axis=0)
    return result
