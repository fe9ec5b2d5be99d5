"""DeepSeek V4.1: V4 with Engram, and with compressed entries and selections that several layers share.

Only a few layers compress, and only a few select. Any other uses the latest of each, beside a window of its own.
One layer also selects blocks of entries, and the indexers from there on choose only among those candidates.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from luce.models.families import deepseek4
from luce.models.graph import Value
from luce.models.minifloats import BlockFormat, Minifloat
from luce.models.modeling import compressed_attention as parts
from luce.models.modeling.engram import ENGRAM_LIMITS, engram, made_up_hash
from luce.models.modeling.family import Family
from luce.models.modeling.hyper_connections import HyperConnections
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, inconsistent, unsupported
from luce.models.network import Network
from luce.models.ops.compressed_attention import (
    Compress,
    CompressedAttention,
    Rows,
    SelectEntries,
    Selection,
    StoredRows,
    StoredSelection,
    StoreRows,
)

RATIOS = (0, 1, 2)
# The model was trained with its caches in these formats.
WINDOW_FORMAT = BlockFormat(Minifloat.E4M3, 32)
ENTRY_FORMAT = BlockFormat(Minifloat.E2M1, 16, e4m3_scales=True)
INDEX_FORMAT = BlockFormat(Minifloat.E2M1, 32)
KV_SOURCES, INDEX_SOURCES = "attention.kv_source_layers", "attention.indexer.source_layers"
CANDIDATE_SOURCE = "attention.indexer.candidate_source_layer"


def network(model: ModelReader) -> Network:
    connections = HyperConnections(model, lagged=True)
    around = connections.around
    return connections.decoder(
        [partial(engram, connections.streams), around("attn", attention), around("ffn", deepseek4.moe)]
    )


def attention(layer: LayerReader, x: Value) -> Value:
    ratio = parts.compress_ratio(layer, RATIOS)
    latent = parts.query_latent(layer, x)
    q = parts.queries(layer, latent)
    rows = parts.window_rows(layer, x, parts.rope_for(layer.model, ratio), WINDOW_FORMAT)
    entries = selection = None
    if ratio:
        entries, keys = entries_and_keys(layer, x, ratio)
        selection = select(layer, x, latent, keys)
    return parts.grouped_output(layer, CompressedAttention(q, rows, parts.sinks(layer), entries, selection))


def entries_and_keys(layer: LayerReader, x: Value, ratio: int) -> tuple[Rows, Rows]:
    """An index key is a projection of its entry, from before that entry's RoPE."""
    source = latest_compressor(layer)
    entries = parts.entry_cache(layer.model, ratio, ENTRY_FORMAT, f"entries of layer {source}")
    keys = parts.index_key_cache(layer.model, ratio, INDEX_FORMAT, f"index keys of layer {source}")
    if source != layer.index:
        return StoredRows(entries), StoredRows(keys)
    pooled = layer.linear("attn_compressor_kv", x, entries.size)
    if ratio > 1:
        pooled = Compress(pooled, layer.linear("attn_compressor_gate", x, entries.size), ratio)
    entry = layer.rms_norm("attn_compressor_norm", pooled)
    key = layer.rms_norm("indexer.k_norm", layer.linear("indexer.attn_k", entry, keys.size))
    return StoreRows(entry, entries), StoreRows(key, keys)


def select(layer: LayerReader, x: Value, latent: Value, keys: Rows) -> Selection:
    model, top_k = layer.model, layer.model.count("attention.indexer.top_k")
    if not selects(layer):
        return StoredSelection("selection", top_k)
    q, head_weights = parts.index_queries(layer, x, latent)
    candidates: Selection | None = None
    if 0 <= (source := model.count(CANDIDATE_SOURCE, default=-1, minimum=-1)) <= layer.index:
        blocks = model.count("attention.indexer.candidate_top_k_blocks")
        block_size = model.count("attention.indexer.candidate_block_size", minimum=2)
        if not selects(LayerReader(model, source)) or latest_compressor(layer) > source:
            raise inconsistent(f"layer {layer.index} cannot select among the candidates of layer {source}")
        # With more blocks than that, they hold all of the source's own best entries, so it too may scan just them.
        if blocks <= top_k:
            raise unsupported(f"only {blocks} candidate blocks for {top_k} selected entries")
        if source == layer.index:
            candidates = SelectEntries(q, head_weights, keys, blocks, block_size, name="candidates")
        else:
            candidates = StoredSelection("candidates", blocks, block_size)
    return SelectEntries(q, head_weights, keys, top_k, candidates=candidates, name="selection")


def compresses(layer: LayerReader) -> bool:
    return layer.has("attn_compressor_kv", usually=layer.index in _listed(layer.model, KV_SOURCES))


def selects(layer: LayerReader) -> bool:
    return layer.has("indexer.attn_q_b", usually=layer.index in _listed(layer.model, INDEX_SOURCES))


def latest_compressor(layer: LayerReader) -> int:
    earlier = (LayerReader(layer.model, index) for index in reversed(range(layer.index + 1)))
    source = next(filter(compresses, earlier), None)
    if not source or not selects(source) or len({parts.compress_ratio(each, RATIOS) for each in (source, layer)}) > 1:
        raise inconsistent(f"no layer compresses and selects the entries that layer {layer.index} reads")
    return source.index


def _listed(model: ModelReader, key: str) -> tuple[int, ...]:
    return model.counts(key, maximum=model.limits["block_count"], default=[])


def file_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config that is cut to fewer layers loses the sources among the others."""
    layers = range(settings["block_count"])
    sources = {
        key: [layer for layer in settings.get(key, []) if layer in layers] for key in (KV_SOURCES, INDEX_SOURCES)
    }
    candidates = {} if settings.get(CANDIDATE_SOURCE) in layers else {CANDIDATE_SOURCE: -1}
    return sources | candidates | made_up_hash(settings)


FAMILY = Family(
    "deepseek41",
    network,
    applied_settings=deepseek4.FAMILY.applied_settings,
    limits={
        **deepseek4.FAMILY.limits,
        **ENGRAM_LIMITS,
        CANDIDATE_SOURCE: 512,
        "attention.indexer.candidate_top_k_blocks": 2**14,
        "attention.indexer.candidate_block_size": 2**10,
    },
    file_settings=file_settings,
)
