"""DeepSeek V4's attention. A cache write absorbs the RMSNorm and the compressor before it.

A cache or a selection that an earlier sublayer has named becomes an ordinary input, so the rest is dataflow.
"""

from dataclasses import replace

from luce.codegen.fusion.columns import in_runs_of
from luce.codegen.fusion.context import Fusion
from luce.codegen.fusion.fused_rows import FusedCompress, FusedCompressedAttention, FusedSelectEntries, FusedStoreRows
from luce.codegen.fusion.norms import is_token_norm
from luce.errors import LuceError
from luce.models.graph import Value
from luce.models.ops.compressed_attention import (
    Compress,
    CompressedAttention,
    SelectEntries,
    StoredRows,
    StoredSelection,
    StoreRows,
)


def compress(op: Value, fusion: Fusion) -> Value | None:
    return FusedCompress(**fusion.arguments_of(op)) if isinstance(op, Compress) else None


def store_rows(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, StoreRows):
        return None
    x, fused = op.x, FusedStoreRows(fusion[op.x], op.cache)
    if is_token_norm(norm := op.x) and fusion.sole_user(norm):
        x, fused = norm.x, replace(fused, x=fusion[norm.x], norm=norm.weight, norm_eps=norm.eps)
    if isinstance(x, Compress) and fusion.sole_user(x) and x.ratio == op.cache.ratio:
        fused = replace(fused, x=fusion[x.values], gates=fusion[x.gates], position_bias=x.position_bias)
    return _named(op.cache.name, fused, fusion)


def select_entries(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, SelectEntries):
        return None
    arguments = fusion.arguments_of(op)
    return _named(arguments.pop("name"), FusedSelectEntries(**arguments), fusion)


def stored(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, StoredRows | StoredSelection):
        return None
    name = op.cache.name if isinstance(op, StoredRows) else op.name
    if name not in fusion.named:
        raise LuceError(f"a layer reads the {name}, which another device has; split before a layer that compresses")
    return fusion.named[name]


def compressed_attention(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, CompressedAttention):
        return None
    return replace(FusedCompressedAttention(**fusion.arguments_of(op)), q=in_runs_of(fusion[op.q], op.head_dim))


def _named(name: str | None, fused: Value, fusion: Fusion) -> Value:
    if name:
        fusion.named[name] = fused
    return fused
