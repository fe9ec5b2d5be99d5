"""The reference for Engram."""

from functools import partial

import numpy as np

from luce.models.ngrams import NgramHasher, ngram_windows
from luce.models.ops.engram import EngramGate, NgramEmbed
from luce.models.reference.forward import Forward, evaluate
from luce.models.reference.functions import Floats, rms_norm, sigmoid
from luce.models.reference.hyper_connections import split_streams


@evaluate.register
def ngram_embed(op: NgramEmbed, forward: Forward) -> Floats:
    hasher = NgramHasher(op.hashing)
    windows = ngram_windows((), forward.tokens, hasher.window)
    return hasher.embed(windows, partial(forward.weights.rows, op.table))


@evaluate.register
def engram_gate(op: EngramGate, forward: Forward) -> Floats:
    floats, streams, kv = forward.weights.floats, op.streams, forward[op.kv]
    weight = floats(op.weight) * floats(op.key_weight) if op.key_weight else floats(op.weight)
    queries, keys = (rms_norm(split_streams(each, streams), op.eps) for each in (forward[op.x], kv))
    match = (queries * keys * weight).sum(axis=2, keepdims=True) * np.float32(streams.size**-0.5)
    gates = sigmoid(np.where(match < 0, np.float32(-1), np.float32(1)) * np.sqrt(np.maximum(np.abs(match), 1e-6)))
    result: Floats = forward[op.x].copy()
    result[:, : streams.columns] += (gates * kv[:, None, streams.columns :]).reshape(len(kv), -1)
    return result
