"""The reference for a mixture of experts."""

import numpy as np
from numpy.typing import NDArray

from luce.models.ops.moe import CombineExperts, ExpertLinear, Route, Scoring
from luce.models.reference.forward import Forward, evaluate
from luce.models.reference.functions import Floats, sigmoid, softplus

ROUTE = np.dtype([("expert", np.int32), ("weight", np.float32)])


def routing_scores(op: Route, forward: Forward) -> tuple[Floats, Floats]:
    """Returns each expert's score, and the biased score by which it is chosen."""
    floats, logits = forward.weights.floats, forward[op.logits]
    if op.scoring is Scoring.SIGMOID:
        scores = sigmoid(logits)
    elif op.scoring is Scoring.SQRT_SOFTPLUS:
        scores = np.sqrt(softplus(logits))
    else:
        scores = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    biased = scores + (floats(op.selection_bias) if op.selection_bias else 0)
    if op.image_bias or op.token_table:
        tokens = np.array(forward.tokens)
        is_text = tokens >= 0
        if op.image_bias:
            biased[~is_text] = scores[~is_text] + floats(op.image_bias)
        if op.token_table:
            # An expert that a row lists twice is chosen once, with twice the weight.
            listed = forward.weights.rows(op.token_table, tokens[is_text].tolist())
            biased[is_text] = (listed[:, :, None] == np.arange(op.experts)).sum(axis=1)
            scores[is_text] *= biased[is_text]
    return scores, biased


@evaluate.register
def route(op: Route, forward: Forward) -> NDArray[np.void]:
    scores, biased = routing_scores(op, forward)
    return routes_to(np.argsort(-biased, axis=1, kind="stable")[:, : op.top_k], scores, op, forward)


def routes_to(chosen: NDArray[np.integer], scores: Floats, op: Route, forward: Forward) -> NDArray[np.void]:
    """Pairs each token's chosen experts with their routing weights."""
    weights = np.take_along_axis(scores, chosen, axis=1)
    weights *= op.scaling_factor / (weights.sum(axis=1, keepdims=True) + 1e-20)
    if op.expert_scales:
        weights *= forward.weights.floats(op.expert_scales)[chosen]
    routes = np.empty(chosen.shape, ROUTE)
    routes["expert"], routes["weight"] = chosen, weights
    return routes


@evaluate.register
def expert_linear(op: ExpertLinear, forward: Forward) -> Floats:
    chosen = forward[op.routes]["expert"]
    groups = forward[op.x].reshape(len(chosen), -1, op.weight.inputs)
    inputs = np.broadcast_to(groups, (*chosen.shape, op.weight.inputs))
    result = np.empty((*chosen.shape, op.weight.outputs), np.float32)
    for expert in np.unique(chosen):
        routed = chosen == expert
        result[routed] = forward.weights.multiply(inputs[routed], op.weight, expert)
    if op.bias:
        result += forward.weights.floats(op.bias)[chosen]
    return result.reshape(len(chosen), -1)


@evaluate.register
def combine_experts(op: CombineExperts, forward: Forward) -> Floats:
    weights = forward[op.routes]["weight"]
    result: Floats = np.einsum("te,ted->td", weights, forward[op.x].reshape(*weights.shape, op.width))
    return result
