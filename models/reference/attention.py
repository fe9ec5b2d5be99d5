"""The reference for RoPE and attention."""

import numpy as np
from numpy.typing import NDArray

from luce.models.kv_types import as_cached, hadamard_rotation, is_quantized
from luce.models.ops.attention import Attention, Rope, StoredKv, StoreKv
from luce.models.ops.latent_attention import LatentAttention, row_type
from luce.models.reference.forward import Forward, evaluate
from luce.models.reference.functions import Floats, rotate, round_to_fp16, round_to_int8
from luce.models.reference.images import last_visible_tokens, mrope_positions

# The scores of this many queries are held at a time, so that memory grows only linearly with the context.
QUERY_CHUNK = 512


@evaluate.register
def rope(op: Rope, forward: Forward) -> Floats:
    factors = forward.weights.floats(op.frequency_factors) if op.frequency_factors else 1.0
    heads = split_heads(forward[op.x], op.head_dim)
    positions = None
    if op.config.sections:
        positions = mrope_positions(heads.shape[1], forward.images, op.config.sections, op.config.dims // 2)
    return _merge_heads(rotate(heads, op.config, factors, forward.first_position, positions))


@evaluate.register
def store_kv(op: StoreKv, forward: Forward) -> Floats:
    _append_to_cache(op, forward)
    return np.empty((len(forward[op.k]), 0), np.float32)


@evaluate.register
def stored_kv(op: StoredKv, forward: Forward) -> Floats:
    return np.empty((0, op.width), np.float32)


@evaluate.register
def attention(op: Attention, forward: Forward) -> Floats:
    rounded = forward.weights.as_mma_operand
    q = split_heads(forward[op.q] * _temperature(op, forward), op.head_dim)
    has_quantized_keys = forward.kv_types is not None and is_quantized(forward.kv_types[0])
    q = _as_int8_queries(q) if forward.int8_queries and has_quantized_keys else rounded(q)
    k, v = map(rounded, _append_to_cache(op, forward))
    return _attend(op, forward, q, k, v)


@evaluate.register
def latent_attention(op: LatentAttention, forward: Forward) -> Floats:
    rounded = forward.weights.as_mma_operand
    rows = np.hstack([forward[op.latent], forward[op.k_rope]])[None]
    if forward.kv_types:
        rows = as_cached(rows, row_type(forward.kv_types))
    k, v = map(rounded, _extend_shared_cache(op.shared_cache, forward, rows, rows[..., : op.value_dim]))
    if not (op.q and op.q_rope):
        return np.empty((len(forward[op.latent]), 0), np.float32)
    parts = split_heads(forward[op.q], op.latent.width), split_heads(forward[op.q_rope], op.k_rope.width)
    return _attend(op, forward, rounded(np.concatenate(parts, axis=-1)), k, v)


def _attend(op: Attention | LatentAttention, forward: Forward, q: Floats, k: Floats, v: Floats) -> Floats:
    """Each of q, k and v is (heads, tokens, dimensions). The queries end where the keys end."""
    rounded = forward.weights.as_mma_operand
    sinks = forward.weights.floats(op.sinks) if op.sinks else np.full(op.heads, -np.inf, np.float32)
    result = np.empty((*q.shape[:2], v.shape[2]), np.float32)
    for head in range(op.heads):
        kv_head = head // (op.heads // len(k))
        for first in range(0, q.shape[1], QUERY_CHUNK):
            queries = slice(first, first + QUERY_CHUNK)
            mask = _mask(op, forward, kv_head, queries, range(k.shape[1] - q.shape[1], k.shape[1]))
            keys = slice(mask.shape[1])
            scores = np.where(mask, q[head, queries] @ k[kv_head, keys].T * op.softmax_scale, -np.inf)
            highest = scores.max(axis=1, keepdims=True)
            weights = np.exp(scores - highest)
            total = weights.sum(axis=1, keepdims=True) + np.exp(sinks[head] - highest, dtype=np.float64)
            result[head, queries] = rounded(weights) @ v[kv_head, keys] / total
    return _merge_heads(result)


def _temperature(op: Attention, forward: Forward) -> Floats:
    positions = forward.first_position + np.arange(len(forward[op.q]))[:, None]
    return np.asarray(1 + op.temperature.beta * np.log1p(positions // op.temperature.interval), np.float32)


def _as_int8_queries(q: Floats) -> Floats:
    """Quantizes each query with one scale, in the rotated basis of the keys."""
    head_dim = q.shape[-1]
    rotation = hadamard_rotation(head_dim)
    restored: Floats = round_to_int8(round_to_fp16(q @ rotation.T), head_dim) @ rotation
    return restored


def _append_to_cache(op: Attention | StoreKv, forward: Forward) -> tuple[Floats, Floats]:
    """Returns all the keys and values that the cache then holds."""
    if isinstance(op.k, StoredKv):
        assert op.shared_cache
        return forward.shared_caches[op.shared_cache]
    k, v = (split_heads(forward[x], op.head_dim) for x in (op.k, op.v))
    if forward.kv_types:
        k, v = map(as_cached, (k, v), forward.kv_types)
    return _extend_shared_cache(op.shared_cache, forward, k, v)


def _extend_shared_cache(name: str | None, forward: Forward, k: Floats, v: Floats) -> tuple[Floats, Floats]:
    if name:
        old_k, old_v = forward.shared_caches.get(name, (k[:, :0], v[:, :0]))
        k, v = np.concatenate([old_k, k], axis=1), np.concatenate([old_v, v], axis=1)
        forward.shared_caches[name] = (k, v)
    return k, v


def _mask(
    op: Attention | LatentAttention, forward: Forward, kv_head: int, queries: slice, indices: range
) -> NDArray[np.bool_]:
    """Says which keys these queries attend to, up to the last that any does. `indices` are the pass's in the cache."""
    query_indices, keys = np.array(indices[queries], np.int32), indices.stop
    images = forward.images if isinstance(op, Attention) and op.bidirectional_images else ()
    last_keys = last_visible_tokens(keys, images)[query_indices]
    key_indices = np.arange(last_keys[-1] + 1 if op.causal else keys, dtype=np.int32)
    distance = query_indices[:, None] - key_indices
    mask: NDArray[np.bool_] = distance < (op.window or keys)
    if op.causal:
        mask &= key_indices <= last_keys[:, None]
    if isinstance(op, Attention) and op.block_mask:
        bits = np.minimum(key_indices // op.block_tokens, 63).astype(np.uint64)
        mask &= (forward[op.block_mask][queries, kv_head, None] >> bits) % 2 == 1
    return mask


def split_heads(x: Floats, head_dim: int) -> Floats:
    return x.reshape(len(x), -1, head_dim).swapaxes(0, 1)


def _merge_heads(heads: Floats) -> Floats:
    return heads.swapaxes(0, 1).reshape(heads.shape[1], -1)
