"""The parts of attention that DeepSeek V4, V4.1 and their drafters share."""

from dataclasses import replace

from luce.models.graph import Value
from luce.models.minifloats import BlockFormat
from luce.models.modeling.attention import AttentionShape, read_yarn
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, unsupported
from luce.models.ops.attention import RopeConfig, Yarn
from luce.models.ops.compressed_attention import RowCache, StoreRows
from luce.models.ops.linear import BatchedLinear
from luce.models.tensor import Tensor

COMPRESSED_ATTENTION_LIMITS = {
    "attention.q_lora_rank": 2**14,
    "attention.output_lora_rank": 2**14,
    "attention.output_group_count": 512,
    "attention.indexer.head_count": 512,
    "attention.indexer.key_length": 512,
    "attention.indexer.top_k": 2**14,
}


def compress_ratio(layer: LayerReader, applied: tuple[int, ...]) -> int:
    """Returns the tokens of each compressed entry, or 0 if the layer has only its window. The list may be too long."""
    ratios = layer.model.counts("attention.compress_ratios", maximum=2**16)
    if layer.index >= len(ratios):
        raise layer.model.fault(f"attention.compress_ratios has {len(ratios)} entries for {layer.model.layers} layers")
    if ratios[layer.index] not in applied:
        raise unsupported(f"a compression ratio of {ratios[layer.index]}")
    return ratios[layer.index]


def rope_for(model: ModelReader, ratio: int) -> RopeConfig:
    """A layer with compressed entries has another base, and YaRN without its magnitude, for all of its rotations."""
    dims = model.count("rope.dimension_count")
    if dims % 2 or dims > model.count("attention.key_length"):
        raise model.fault(f"RoPE cannot rotate {dims} dimensions of a head of {model.count('attention.key_length')}")
    key = "attention.compress_rope_freq_base" if ratio else "rope.freq_base"
    base = model.real(key, minimum=1.0, maximum=1e12, default=None if ratio else 1e4)
    yarn = read_yarn(model, AttentionShape(1, 1, dims, base, dims, None)) if ratio else None
    return RopeConfig(base, dims, interleaved=True, yarn=replace(yarn or Yarn(), magnitude=1.0))


def query_latent(layer: LayerReader, x: Value) -> Value:
    return layer.rms_norm("attn_q_a_norm", layer.linear("attn_q_a", x, layer.model.count("attention.q_lora_rank")))


def queries(layer: LayerReader, latent: Value) -> Value:
    heads, head_dim = (layer.model.count(f"attention.{key}") for key in ("head_count", "key_length"))
    return layer.linear("attn_q_b", latent, heads * head_dim)


def index_queries(layer: LayerReader, x: Value, latent: Value) -> tuple[Value, Value]:
    """Returns the indexer's queries, and the weight of each of its heads."""
    heads = layer.model.count("attention.indexer.head_count")
    q = layer.linear("indexer.attn_q_b", latent, heads * layer.model.count("attention.indexer.key_length"))
    return q, layer.linear("indexer.proj", x, heads)


def window_rows(
    layer: LayerReader, x: Value, rope: RopeConfig, trained_format: BlockFormat, name: str | None = None
) -> StoreRows:
    size, window = (layer.model.count(f"attention.{key}") for key in ("key_length", "sliding_window"))
    row = layer.rms_norm("attn_kv_a_norm", layer.linear("attn_kv", x, size))
    return StoreRows(row, RowCache(size, rope, window=window, trained_format=trained_format, name=name))


def entry_cache(model: ModelReader, ratio: int, trained_format: BlockFormat, name: str | None = None) -> RowCache:
    return RowCache(model.count("attention.key_length"), rope_for(model, ratio), ratio, 0, trained_format, name)


def index_key_cache(model: ModelReader, ratio: int, trained_format: BlockFormat, name: str | None = None) -> RowCache:
    size, rope = model.count("attention.indexer.key_length"), rope_for(model, ratio)
    if rope.dims > size:
        raise model.fault(f"RoPE cannot rotate {rope.dims} dimensions of an index key of {size}")
    return RowCache(size, rope, ratio, 0, trained_format, name)


def sinks(layer: LayerReader) -> Tensor:
    return layer.weight("attn_sinks", layer.model.count("attention.head_count"))


def grouped_output(layer: LayerReader, attended: Value) -> Value:
    """Each group of heads has a low-rank projection of its own, and one more matrix joins the groups."""
    model = layer.model
    groups, rank = model.count("attention.output_group_count"), model.count("attention.output_lora_rank")
    if model.count("attention.head_count") % groups:
        raise model.fault(f"its {model.count('attention.head_count')} heads do not make {groups} groups")
    projected = BatchedLinear(attended, layer.weight("attn_output_a", groups, rank, attended.width // groups))
    return layer.linear("attn_output_b", projected, model.hidden_size)
