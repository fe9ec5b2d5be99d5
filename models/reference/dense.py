"""The reference for the ops that treat each token by itself."""

import numpy as np

from luce.models.graph import Add, Mul
from luce.models.network import PerLayerInput
from luce.models.ops.columns import Concat, View
from luce.models.ops.elementwise import (
    Activation,
    Clamp,
    ClampedSwiglu,
    LearnedScale,
    Nonlinearity,
    Scale,
    Softcap,
    Standardize,
)
from luce.models.ops.linear import BatchedLinear, Embed, Linear
from luce.models.ops.norms import LayerNorm, RmsNorm
from luce.models.reference import functions
from luce.models.reference.forward import Forward, evaluate
from luce.models.reference.functions import Floats

NONLINEARITIES = {
    Nonlinearity.SILU: functions.silu,
    Nonlinearity.GELU_TANH: functions.gelu_tanh,
    Nonlinearity.SIGMOID: functions.sigmoid,
    Nonlinearity.SOFTPLUS: functions.softplus,
    Nonlinearity.SQUARED_RELU: functions.squared_relu,
    Nonlinearity.GELU: functions.gelu,
}


@evaluate.register
def embed(op: Embed, forward: Forward) -> Floats:
    return forward.weights.rows(op.table, [max(token, 0) for token in forward.tokens])  # as table_row() does


@evaluate.register
def per_layer_input(op: PerLayerInput, forward: Forward) -> Floats:
    assert forward.per_layer_input is not None
    return forward.per_layer_input


@evaluate.register
def linear(op: Linear, forward: Forward) -> Floats:
    result = forward.weights.multiply(forward[op.x], op.weight)
    return (result + forward.weights.floats(op.bias) if op.bias else result)[:, : op.width]


@evaluate.register
def batched_linear(op: BatchedLinear, forward: Forward) -> Floats:
    groups = np.hsplit(forward[op.x], op.weight.matrices)
    return np.hstack([forward.weights.multiply(x, op.weight, index) for index, x in enumerate(groups)])


@evaluate.register
def rms_norm(op: RmsNorm, forward: Forward) -> Floats:
    normed = functions.rms_norm(forward[op.x].reshape(-1, op.size), op.eps)
    if op.weight:
        normed = normed * forward.weights.floats(op.weight)
    return normed.reshape(-1, op.width)


@evaluate.register
def layer_norm(op: LayerNorm, forward: Forward) -> Floats:
    centred = forward[op.x] - forward[op.x].mean(axis=1, keepdims=True)
    normed = functions.rms_norm(centred, op.eps) * forward.weights.floats(op.weight)
    return normed + forward.weights.floats(op.bias) if op.bias else normed


@evaluate.register
def add(op: Add, forward: Forward) -> Floats:
    result: Floats = forward[op.x] + forward[op.y]
    return result


@evaluate.register
def mul(op: Mul, forward: Forward) -> Floats:
    result: Floats = forward[op.x] * forward[op.y].repeat(op.x.width // op.y.width, axis=1)
    return result


@evaluate.register
def activation(op: Activation, forward: Forward) -> Floats:
    return NONLINEARITIES[op.function](forward[op.x])


@evaluate.register
def clamped_swiglu(op: ClampedSwiglu, forward: Forward) -> Floats:
    limit = op.clamp.limit
    gate, up = np.minimum(forward[op.gate], limit), np.clip(forward[op.up], -limit, limit)
    result: Floats = gate * functions.sigmoid(op.clamp.alpha * gate) * (up + op.clamp.up_offset)
    return result


@evaluate.register
def scale(op: Scale, forward: Forward) -> Floats:
    result: Floats = forward[op.x] * np.float32(op.factor)
    return result


@evaluate.register
def learned_scale(op: LearnedScale, forward: Forward) -> Floats:
    result: Floats = forward[op.x] * forward.weights.floats(op.weight)
    return result


@evaluate.register
def softcap(op: Softcap, forward: Forward) -> Floats:
    result: Floats = op.cap * np.tanh(forward[op.x] / op.cap)
    return result


@evaluate.register
def clamp(op: Clamp, forward: Forward) -> Floats:
    result: Floats = np.clip(forward[op.x], forward.weights.floats(op.low), forward.weights.floats(op.high))
    return result


@evaluate.register
def standardize(op: Standardize, forward: Forward) -> Floats:
    result: Floats = (forward[op.x] - forward.weights.floats(op.mean)) * forward.weights.floats(op.scale)
    return result


@evaluate.register
def view(op: View, forward: Forward) -> Floats:
    columns = op.offset + op.stride * np.arange(op.groups)[:, None] + np.arange(op.size)
    return forward[op.x].take(columns.ravel(), axis=1)


@evaluate.register
def concat(op: Concat, forward: Forward) -> Floats:
    return np.hstack([forward[op.x], forward[op.y]])
