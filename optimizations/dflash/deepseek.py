"""The layers of DeepSeek V4's and V4.1's DSpark drafters, which are the model's own kind, without compression.

A block's tokens see each other in both directions, and one whole sliding window before the anchor.
The window's rows are projected from the target's features, without the layer's `attn_norm`.
"""

from functools import partial

from luce.models.families import deepseek4, deepseek41
from luce.models.gguf.header import Header
from luce.models.graph import Block, Value
from luce.models.modeling import compressed_attention as parts
from luce.models.modeling.hyper_connections import HyperConnections
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader
from luce.models.ops.compressed_attention import CompressedAttention, StoreRows
from luce.models.ops.hyper_connections import ExpandStreams
from luce.optimizations.dflash.drafter import Backbone, cache_name

DEEPSEEK_LIMITS = deepseek4.FAMILY.limits
# llama.cpp marks V4.1's drafters with this key.
LAGGED = "dflash.hyper_connection.single_pass"


def is_deepseek(header: Header) -> bool:
    return bool(header.metadata.get("dflash.hyper_connection.count"))


def is_lagged(header: Header) -> bool:
    return bool(header.metadata.get(LAGGED))


def version_of(*, lagged: bool) -> str:
    return "DeepSeek V4.1" if lagged else "DeepSeek V4"


def read_backbone(model: ModelReader) -> Backbone:
    lagged = is_lagged(model.header)
    connections = HyperConnections(model, lagged=lagged)
    streams = connections.streams
    row_format = deepseek41.WINDOW_FORMAT if lagged else deepseek4.ROW_FORMAT

    def window_rows(layer: LayerReader, x: Value) -> StoreRows:
        return parts.window_rows(layer, x, parts.rope_for(model, 0), row_format, cache_name(layer.index))

    def attention(layer: LayerReader, x: Value) -> Value:
        q, rows = parts.queries(layer, parts.query_latent(layer, x)), window_rows(layer, x)
        eps = None if lagged else model.eps
        return parts.grouped_output(
            layer, CompressedAttention(q, rows, parts.sinks(layer), q_norm_eps=eps, causal=False)
        )

    readers = [LayerReader(model, index) for index in range(model.layers)]
    return Backbone(
        context_rows=tuple(Block.trace(partial(window_rows, layer), streams.size) for layer in readers),
        residual_start=Block.trace(lambda x: ExpandStreams(x, streams), streams.size),
        layers=connections.layers([connections.around("attn", attention), connections.around("ffn", deepseek4.moe)]),
        collapse=Block.trace(connections.collapse, streams.width),
    )
