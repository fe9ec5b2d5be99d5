"""DeepSeek V4: hyper-connections, attention over a window and over compressed entries, and hash routing.

A layer with a compression ratio of 128 attends to all of its entries. With a ratio of 4, an indexer selects the best.
"""

from luce.models.graph import Value
from luce.models.minifloats import BlockFormat, Minifloat
from luce.models.modeling import compressed_attention as parts
from luce.models.modeling.attention import YARN_SETTINGS
from luce.models.modeling.deepseek_checkpoint import CHECKPOINT
from luce.models.modeling.family import Family
from luce.models.modeling.ffn import expert_linear, experts_per_token, router_logits
from luce.models.modeling.hyper_connections import HYPER_CONNECTION_LIMITS, HyperConnections
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader
from luce.models.network import Network
from luce.models.ops.compressed_attention import Compress, CompressedAttention, RowCache, SelectEntries, StoreRows
from luce.models.ops.elementwise import ClampedSwiglu, SwigluClamp
from luce.models.ops.moe import CombineExperts, Route, Scoring

# The ratio whose groups overlap, and whose entries an indexer selects.
SPARSE_RATIO = 4
# The model was trained with its caches in these formats.
ROW_FORMAT = BlockFormat(Minifloat.E4M3, 64, fp16_channels=64)
INDEX_FORMAT = BlockFormat(Minifloat.E2M1, 32, hadamard=True)


def network(model: ModelReader) -> Network:
    connections = HyperConnections(model, lagged=False)
    return connections.decoder([connections.around("attn", attention), connections.around("ffn", moe)])


def attention(layer: LayerReader, x: Value) -> Value:
    model, ratio = layer.model, parts.compress_ratio(layer, (0, SPARSE_RATIO, 128))
    latent = parts.query_latent(layer, x)
    q = parts.queries(layer, latent)
    rows = parts.window_rows(layer, x, parts.rope_for(model, ratio), ROW_FORMAT)
    entries = selection = None
    if ratio:
        entries = compressor(layer, "attn_compressor", x, parts.entry_cache(model, ratio, ROW_FORMAT))
    if ratio == SPARSE_RATIO:
        keys = compressor(layer, "indexer_compressor", x, parts.index_key_cache(model, ratio, INDEX_FORMAT))
        selection = SelectEntries(*parts.index_queries(layer, x, latent), keys, model.count("attention.indexer.top_k"))
    attended = CompressedAttention(
        q, rows, parts.sinks(layer), entries, selection, q_norm_eps=model.eps, bidirectional_images=takes_images(layer)
    )
    return parts.grouped_output(layer, attended)


def compressor(layer: LayerReader, role: str, x: Value, cache: RowCache) -> StoreRows:
    overlap = cache.ratio == SPARSE_RATIO
    width = cache.size * (1 + overlap)
    values, gates = layer.linear(f"{role}_kv", x, width), layer.linear(f"{role}_gate", x, width)
    pooled = Compress(values, gates, cache.ratio, layer.weight(f"{role}_ape", cache.ratio, width), overlap)
    return StoreRows(layer.rms_norm(f"{role}_norm", pooled), cache)


def moe(layer: LayerReader, x: Value) -> Value:
    routes, size = route(layer, x), layer.count("expert_feed_forward_length")
    clamp = SwigluClamp(layer.real("swiglu_clamp_exp", minimum=1e-3, maximum=1e6))
    gate = expert_linear(layer, "ffn_gate_exps", x, routes, (size, x.width))
    up = expert_linear(layer, "ffn_up_exps", x, routes, (size, x.width))
    routed = expert_linear(layer, "ffn_down_exps", ClampedSwiglu(gate, up, clamp), routes, (x.width, size))

    size *= layer.model.count("expert_shared_count")
    clamp = SwigluClamp(layer.real("swiglu_clamp_shexp", minimum=1e-3, maximum=1e6, default=clamp.limit))
    gate, up = layer.linear("ffn_gate_shexp", x, size), layer.linear("ffn_up_shexp", x, size)
    return layer.linear("ffn_down_shexp", ClampedSwiglu(gate, up, clamp), x.width) + CombineExperts(routed, routes)


def route(layer: LayerReader, x: Value) -> Value:
    """The first layers look a token's experts up in a table. A model that takes images has a bias for their tokens."""
    model, logits, top_k = layer.model, router_logits(layer, x), experts_per_token(layer)
    model.require("expert_gating_func", 4, "sqrtsoftplus")
    model.require("expert_weights_norm", True)
    is_hashed = layer.index < model.count("hash_layer_count", default=0, minimum=0)
    if is_hashed:
        model.ignore(f"blk.{layer.index}.exp_probs_b.bias")
    return Route(
        logits,
        top_k,
        Scoring.SQRT_SOFTPLUS,
        selection_bias=None if is_hashed else layer.tensor("exp_probs_b.bias", logits.width),
        scaling_factor=model.real("expert_weights_scale", minimum=1e-3, maximum=1e3),
        token_table=model.integers(f"blk.{layer.index}.ffn_gate_tid2eid.weight", model.vocab, top_k)
        if is_hashed
        else None,
        image_bias=layer.tensor("exp_probs_b_vl.bias", logits.width) if takes_images(layer) else None,
    )


def takes_images(layer: LayerReader) -> bool:
    """Only the router's bias for image tokens marks the file of such a model."""
    model = layer.model
    return model.has(f"blk.{layer.index}.exp_probs_b_vl.bias", usually=bool(model.setting("vision", False)))


FAMILY = Family(
    "deepseek4",
    network,
    CHECKPOINT,
    applied_settings=("expert_count", "attention.sliding_window", *YARN_SETTINGS),
    limits={
        **HYPER_CONNECTION_LIMITS,
        **parts.COMPRESSED_ATTENTION_LIMITS,
        "hash_layer_count": 512,
        "expert_shared_count": 32,
    },
)
