"""The reference for DeepSeek V4's attention. The value of a StoreRows is all the rows that its cache then holds."""

import numpy as np
from numpy.typing import NDArray

from luce.models.ops.attention import RopeConfig
from luce.models.ops.compressed_attention import (
    Compress,
    CompressedAttention,
    RowCache,
    SelectEntries,
    StoredRows,
    StoredSelection,
    StoreRows,
    leading_pads,
)
from luce.models.reference.attention import split_heads
from luce.models.reference.forward import Forward, evaluate
from luce.models.reference.functions import Floats, rms_norm, rotate, round_to_fp16

Indices = NDArray[np.int32]
# It pads a selection that has fewer than `top_k` entries.
NO_ENTRY = -1


@evaluate.register
def compress(op: Compress, forward: Forward) -> Floats:
    tokens = len(forward[op.values])
    closed = tokens // op.ratio * op.ratio
    values, gates = (forward[x][:closed].reshape(-1, op.ratio, x.width) for x in (op.values, op.gates))
    if op.position_bias:
        gates = gates + forward.weights.floats(op.position_bias)
    if op.overlap:
        values, gates = _with_previous_group(values, 0), _with_previous_group(gates, -np.inf)
    weights = np.exp(gates - gates.max(axis=1, keepdims=True))
    result = np.zeros((tokens, op.width), np.float32)
    result[op.ratio - 1 :: op.ratio] = (weights * values).sum(axis=1) / weights.sum(axis=1)
    return result


def _with_previous_group(groups: Floats, missing: float) -> Floats:
    first_halves, second_halves = np.split(groups, 2, axis=2)
    previous = np.roll(first_halves, 1, axis=0)
    previous[:1] = missing
    return np.concatenate([previous, second_halves], axis=1)


@evaluate.register
def store_rows(op: StoreRows, forward: Forward) -> Floats:
    cache = op.cache
    # Each row first moves to its group's first token, whose position it has.
    at_first_tokens = forward[op.x][None, cache.ratio - 1 :]
    rows = _as_stored(_rotate(at_first_tokens, cache.rope, forward)[0, :: cache.ratio], cache, forward)
    if cache.name:
        if cache.name in forward.shared_caches:
            rows = np.vstack([forward.shared_caches[cache.name][0], rows])
        forward.shared_caches[cache.name] = rows, rows
    return rows


@evaluate.register
def stored_rows(op: StoredRows, forward: Forward) -> Floats:
    assert op.cache.name
    return forward.shared_caches[op.cache.name][0]


@evaluate.register
def stored_selection(op: StoredSelection, forward: Forward) -> Indices:
    return forward.shared_caches[op.name][0].astype(np.int32)


@evaluate.register
def select_entries(op: SelectEntries, forward: Forward) -> Indices:
    selected = np.full((len(forward[op.q]), op.top_k), NO_ENTRY, np.int32)
    for token, scores in enumerate(index_scores(op, forward)):
        best = np.argsort(-scores, kind="stable")[: op.top_k]
        best = np.sort(best[scores[best] > -np.inf])
        selected[token, : len(best)] = best
    if op.name:
        forward.shared_caches[op.name] = (selected.astype(np.float32),) * 2
    return selected


def index_scores(op: SelectEntries, forward: Forward) -> list[Floats]:
    """Returns each token's score of every entry, or block, that it sees. One that is no candidate scores -inf."""
    cache, keys = op.keys.cache, forward.weights.as_mma_operand(forward[op.keys])
    q = _rotate(split_heads(forward[op.q], cache.size), cache.rope, forward)
    stored = cache.format_for(forward.kv_types)
    q = forward.weights.as_mma_operand(stored.round_trip(q) if stored else q)
    rows = []
    for token, head_weights in enumerate(forward[op.head_weights]):
        visible = (token + 1) // cache.ratio
        scores = head_weights @ np.maximum(q[:, token] @ keys[:visible].T, 0)
        if op.candidates:
            blocks = np.arange(visible) // op.candidates.block_size
            scores[~np.isin(blocks, forward[op.candidates][token])] = -np.inf
        if op.block_size > 1 and visible:
            scores = np.maximum.reduceat(scores, np.arange(0, visible, op.block_size))
            scores[-1] = np.inf
        rows.append(scores)
    return rows


@evaluate.register
def compressed_attention(op: CompressedAttention, forward: Forward) -> Floats:
    rounded, rope = forward.weights.as_mma_operand, op.rows.cache.rope
    q = split_heads(forward[op.q], op.head_dim)
    q = rounded(_rotate(rms_norm(q, op.q_norm_eps) if op.q_norm_eps else q, rope, forward))
    sinks, result = forward.weights.floats(op.sinks)[:, None], np.empty_like(q)
    for token in range(q.shape[1]):
        keys = rounded(np.vstack([_window_of(op, forward, token), *_entries_of(op, forward, token)]))
        scores = q[:, token] @ keys.T * np.float32(op.head_dim**-0.5)
        highest = scores.max(axis=1, keepdims=True)
        weights = np.exp(scores - highest)
        total = weights.sum(axis=1, keepdims=True) + np.exp(sinks - highest, dtype=np.float64)
        result[:, token] = rounded(weights) @ keys / total
    # Conjugating each pair before and after a rotation inverts it.
    conjugate = np.resize(np.array([1, -1], np.float32), op.head_dim)
    return (_rotate(result * conjugate, rope, forward) * conjugate).swapaxes(0, 1).reshape(-1, op.width)


def _window_of(op: CompressedAttention, forward: Forward, token: int) -> Floats:
    rows, window = forward[op.rows], op.rows.cache.window
    cached = len(rows) - len(forward[op.q])
    first, end = (cached + token + 1 - window, cached + token + 1) if op.causal else (cached - window, len(rows))
    for image in forward.images if op.bidirectional_images else ():
        span = range(image.start + leading_pads(image.start), image.tokens.stop)
        if cached + token in span:
            first, end = min(first, span.start), span.stop
    return rows[max(first, 0) : end]


def _entries_of(op: CompressedAttention, forward: Forward, token: int) -> list[Floats]:
    if not op.entries:
        return []
    visible = forward[op.entries][: (token + 1) // op.entries.cache.ratio]
    if not op.selection:
        return [visible]
    selected = forward[op.selection][token]
    return [visible[selected[selected != NO_ENTRY]]]


def _rotate(heads: Floats, rope: RopeConfig, forward: Forward) -> Floats:
    """Applies RoPE to the last channels of (heads, tokens, head_dim)."""
    rotated = rotate(heads[..., -rope.dims :], rope, first_position=forward.first_position)
    return np.concatenate([heads[..., : -rope.dims], rotated], axis=-1)


def _as_stored(rows: Floats, cache: RowCache, forward: Forward) -> Floats:
    if stored := cache.format_for(forward.kv_types):
        return stored.round_trip(rows)
    return round_to_fp16(rows) if forward.kv_types else rows
