"""Lowers the writes to DeepSeek V4's caches, and their commits, to portable ops.

templates/common/row_cache.h says where a row lies.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from luce.codegen.constants import Rotary, pascal_case
from luce.codegen.fusion.fused_rows import FusedCompress, FusedStoreRows
from luce.codegen.kernel_spec import Access, Operand
from luce.codegen.lowering.context import StageContext
from luce.codegen.lowering.portable import Binding, portable_call
from luce.codegen.plan import SCRATCH, Buffer, Call
from luce.codegen.portable import Portable, TreeLog
from luce.conf.schema import Config
from luce.models.graph import FP32_BYTES, Value
from luce.models.minifloats import BlockFormat, Minifloat
from luce.models.ops.compressed_attention import SPARE_RING_ROWS, Compress, RowCache

# A GPU's thread block has a thread for each channel of a row, up to this many warps.
MAX_ROW_WARPS = 16


@dataclass(frozen=True)
class RowLayout:
    """The constants of a RowCache and of its rows (templates/kv/rows.h)."""

    size: int
    ratio: int
    window: int
    ring_rows: int
    bytes: int
    bits: int
    block: int
    fp16_channels: int
    e4m3_scales: bool
    hadamard: bool

    @classmethod
    def of(cls, cache: RowCache, config: Config) -> "RowLayout":
        declared = cache.declaration(config.kv.types)
        stored = cache.format_for(config.kv.types) or BlockFormat(Minifloat.E4M3, 32, fp16_channels=cache.size)
        return cls(
            cache.size,
            cache.ratio,
            cache.window,
            declared.ring_entries,
            declared.entry_bytes,
            stored.bits,
            stored.block,
            stored.fp16_channels,
            stored.e4m3_scales,
            stored.hadamard,
        )


def row_cache_operand(layout: str, access: Access = Access.READ) -> Operand:
    """`layout` names the kernel's constant that is the cache's RowLayout."""
    return Operand(f"RowCache<{pascal_case(layout)}>", access, ("rows", "log", "staged"))


def row_buffers(op: FusedStoreRows | None, context: StageContext) -> Mapping[str, Buffer | None]:
    """Returns the members of a RowCache operand, for the cache that the op writes."""
    if op is None:
        return {"rows": None, "log": None, "staged": None}
    cache = op.cache.declaration(context.config.kv.types)
    if cache.shared:
        log = context.plan.named(SCRATCH, f"log of {cache.name}", context.config.batch.tree_tokens * cache.entry_bytes)
    else:
        log = context.tree_log(op, cache.entry_bytes, "row log")
    return {
        "rows": context.cache(op, cache),
        "log": log,
        "staged": context.buffer(op) if _stages(op, context) else None,
    }


def compress_call(op: FusedCompress, context: StageContext) -> Call:
    return portable_call(_compressor(op, context), context, result=op)


def store_calls(op: FusedStoreRows, context: StageContext) -> list[Call]:
    rows = RowLayout.of(op.cache, context.config)
    if _stages(op, context):
        context.bind(op, context.plan.transient("staged rows", context.max_tokens(op) * rows.bytes))
    writer = _compressor(op.compress, context) if op.compress else Portable("store_rows", operands={"x": op.x})
    constants = {"stores_rows": True, "rows": rows, "rotary": Rotary.of_config(op.cache.rope), "norm_eps": op.norm_eps}
    writer = replace(
        writer,
        constants={**writer.constants, **constants},
        operands={**writer.operands, "norm": op.norm},
        size=Value.NO_OUTPUT,
        warps=_warps(rows.size),
        # A RowWriter has the row, 32 partial sums and a byte for each scale.
        shared_bytes=FP32_BYTES * (rows.size + 32) + rows.size // 8,
    )
    store = portable_call(writer, context, result=op, extra=_cache_binding(row_buffers(op, context)))
    return [replace(store, writes_batch=False), *([] if context.users[op] else unstage_calls(op, context))]


def unstage_calls(op: FusedStoreRows, context: StageContext) -> list[Call]:
    """Returns the calls that move a long chain's last window to the ring buffer, once the old rows have been read."""
    if not _stages(op, context):
        return []
    call = _copy_rows(op, row_buffers(op, context), context, is_commit=False)
    return [replace(call, writes_batch=False, tokens=range(SPARE_RING_ROWS + 1, context.config.batch.tokens + 1))]


def commit_rows_call(op: FusedStoreRows, context: StageContext) -> Call:
    return _copy_rows(op, {**row_buffers(op, context), "staged": None}, context, is_commit=True)


def commit_compressor_call(op: FusedStoreRows | FusedCompress, context: StageContext) -> Call:
    compress = op if isinstance(op, FusedCompress) else op.compress
    assert compress
    return portable_call(_compressor(compress, context), context, result=op, is_commit=True)


def _stages(op: FusedStoreRows, context: StageContext) -> bool:
    return op.cache.window > 0 and context.max_tokens(op) > SPARE_RING_ROWS


def _warps(channels: int) -> int:
    return min(MAX_ROW_WARPS, channels // 32)


def _compressor(op: Compress, context: StageContext) -> Portable:
    (state,) = op.caches(context.config.kv.types)
    return Portable(
        "compress",
        constants={"width": op.width, "ratio": op.ratio, "overlap": op.overlap, "stores_rows": False},
        operands={
            "values": op.values,
            "gates": op.gates,
            "position_bias": op.position_bias,
            "state": state,
            "tree_log": TreeLog(2 * FP32_BYTES * op.values.width),
        },
        size=op.width,
        warps=_warps(op.width),
    )


def _cache_binding(buffers: Mapping[str, Buffer | None]) -> Mapping[str, Binding]:
    return {"cache": (row_cache_operand("rows", Access.UPDATE), buffers)}


def _copy_rows(
    op: FusedStoreRows, buffers: Mapping[str, Buffer | None], context: StageContext, *, is_commit: bool
) -> Call:
    copy = Portable("copy_rows", {"rows": RowLayout.of(op.cache, context.config), "is_commit": is_commit})
    return portable_call(copy, context, extra=_cache_binding(buffers), is_commit=is_commit)
