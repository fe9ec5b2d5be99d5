"""Cuts a vision network into stages, each of which runs on any chunk of an image by itself.

Only attention and the merging of patches read other tokens, so the cuts lie just before them.
A stage thus starts with one layer's attention, and ends by storing the next layer's queries, keys and values.
"""

from collections.abc import Iterator
from functools import partial

from luce.codegen.encoder.ops import GRID_OPERAND, PROJECTED, AttentionCaches, CachedAttention, StoreQkv, hidden_cache
from luce.codegen.portable import Portable
from luce.codegen.program import Stage
from luce.models.graph import Dtype, Value, schedule
from luce.models.ops.vision import EncoderAttention, MergePatches
from luce.models.vision.network import VisionNetwork

EMBEDDING, PROJECTOR = "patch embedding", "projector"


def encoder_stages(network: VisionNetwork, cache_element: Dtype) -> dict[str, Stage]:
    """Returns the stages in the order in which they run. The projector's tokens are merged patches."""
    effects = list(_effects_between_cuts(network, cache_element))
    names = [EMBEDDING, *(f"layer {index}" for index in range(len(effects) - 1))]
    stages = {name: Stage(each) for name, each in zip(names, effects, strict=True)}
    return stages | {PROJECTOR: Stage(exports={PROJECTED: network.projector(rewrite=_merging_from_cache)})}


def _effects_between_cuts(network: VisionNetwork, cache_element: Dtype) -> Iterator[list[Value]]:
    x, parity = network.embedding(), 0
    for sublayer in (sublayer for layer in network.layers for sublayer in layer.sublayers):
        output = sublayer(x)
        if sublayer.find(EncoderAttention):
            (attention,) = (each for each in schedule([output], known=[x]) if isinstance(each, EncoderAttention))
            caches = AttentionCaches(attention.heads, attention.head_dim, cache_element, parity)
            yield [_store_hidden(x), StoreQkv(attention.q, attention.k, attention.v, caches)]
            output = sublayer(_load_hidden(x.width), partial(_attending_to_cache, caches))
            parity ^= 1
        x = output
    yield [_store_hidden(x)]


def _store_hidden(x: Value) -> Value:
    return Portable("store_hidden", {"width": x.width}, {"x": x, "hidden": hidden_cache(x.width)})


def _load_hidden(width: int) -> Value:
    return Portable("load_hidden", {"width": width}, {"hidden": hidden_cache(width)}, width)


def _attending_to_cache(caches: AttentionCaches, op: Value) -> Value:
    return CachedAttention(caches, op.softmax_scale) if isinstance(op, EncoderAttention) else op


def _merging_from_cache(op: Value) -> Value:
    if not isinstance(op, MergePatches):
        return op
    constants = {"width": op.width, "hidden_size": op.x.width, "size": op.size, "merging": op.merging}
    return Portable("merge_patches", constants, {"hidden": hidden_cache(op.x.width), "grid": GRID_OPERAND}, op.width)
