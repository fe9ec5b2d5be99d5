"""The reference for hyper-connections."""

import numpy as np

from luce.models.ops.hyper_connections import (
    CollapseStreams,
    ExpandStreams,
    MeanOfStreams,
    MixingWeights,
    Streams,
    UpdateStreams,
)
from luce.models.reference.forward import Forward, evaluate
from luce.models.reference.functions import Floats, rms_norm, sigmoid


@evaluate.register
def expand_streams(op: ExpandStreams, forward: Forward) -> Floats:
    x, count = forward[op.x], op.streams.count
    first_only = np.broadcast_to(np.eye(1, count, dtype=np.float32), (len(x), count))
    return join_streams(x[:, None].repeat(count, axis=1), first_only, op.streams)


@evaluate.register
def mixing_weights(op: MixingWeights, forward: Forward) -> Floats:
    floats, count = forward.weights.floats, op.streams.count
    projected = rms_norm(forward[op.x][:, : op.streams.columns], op.norm_eps) @ floats(op.weight).T
    part_of_column = np.minimum(np.arange(op.width) // count, 2)
    logits = projected * floats(op.scales).ravel()[part_of_column] + floats(op.bias).ravel()
    pre = sigmoid(logits[:, :count]) + np.float32(op.eps)
    if op.width == count:
        return pre
    post = 2 * sigmoid(logits[:, count : 2 * count])
    matrix = _sinkhorn(logits[:, 2 * count :].reshape(-1, count, count), op.sinkhorn_iterations, op.eps)
    return np.hstack([pre, post, matrix.reshape(len(matrix), -1)])


@evaluate.register
def collapse_streams(op: CollapseStreams, forward: Forward) -> Floats:
    weights = forward[op.mixing] if op.mixing else forward[op.x][:, op.streams.columns :]
    result: Floats = np.einsum("ti,tid->td", weights[:, : op.streams.count], split_streams(forward[op.x], op.streams))
    return result


@evaluate.register
def mean_of_streams(op: MeanOfStreams, forward: Forward) -> Floats:
    result: Floats = split_streams(forward[op.x], op.streams).mean(axis=1)
    return result


@evaluate.register
def update_streams(op: UpdateStreams, forward: Forward) -> Floats:
    count = op.streams.count
    pre, post, matrix = np.hsplit(forward[op.mixing], [count, 2 * count])
    remixed = matrix.reshape(-1, count, count).swapaxes(1, 2) @ split_streams(forward[op.x], op.streams)
    return join_streams(remixed + post[:, :, None] * forward[op.y][:, None], pre, op.streams)


def split_streams(x: Floats, streams: Streams) -> Floats:
    """Returns the residual as (tokens, streams, size), without its lagged columns."""
    return x[:, : streams.columns].reshape(len(x), streams.count, streams.size)


def join_streams(values: Floats, pre: Floats, streams: Streams) -> Floats:
    joined = np.zeros((len(values), streams.width), np.float32)
    joined[:, : streams.columns] = values.reshape(len(values), -1)
    if streams.lagged:
        joined[:, streams.columns : streams.columns + streams.count] = pre
    return joined


def _sinkhorn(logits: Floats, iterations: int, eps: float) -> Floats:
    matrix: Floats = np.exp(logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)) + np.float32(eps)
    for iteration in range(iterations):
        if iteration:
            matrix /= matrix.sum(axis=2, keepdims=True) + eps
        matrix /= matrix.sum(axis=1, keepdims=True) + eps
    return matrix
