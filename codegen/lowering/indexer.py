"""Lowers DeepSeek V4's indexer to two portable ops: a scan that is split along the entries, and a merge."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from luce.codegen.constants import Rotary
from luce.codegen.fusion.fused_rows import FusedSelectEntries
from luce.codegen.kernel_spec import Access, Operand
from luce.codegen.lowering.context import StageContext
from luce.codegen.lowering.portable import Binding, portable_call
from luce.codegen.lowering.row_caches import RowLayout, row_buffers, row_cache_operand
from luce.codegen.plan import Call, round_up
from luce.codegen.portable import Portable
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.models.graph import WORD_BYTES

SCAN_WARPS, SELECT_WARPS = 8, 16
# The most keys that one round of each op's top-k takes. Each round has a fixed cost of about twenty barriers.
MAX_SCAN_ROUND, MAX_SELECT_ROUND, MIN_ROUND = 4096, 8192, 256
# A scan is split until it has this many thread groups: on the CPU in all, and on a GPU for each SM.
CPU_GROUPS, GROUPS_PER_SM = 16, 2
# The shared memory that is left to the op's reductions and to the Megakernel's interpreter.
RESERVED_KIB = 3


@dataclass(frozen=True)
class ScanShape:
    """The constants of an EntryScan (templates/common/entry_scan.h)."""

    ratio: int
    top_k: int
    block_size: int
    # The number of candidate blocks, or 0 if every entry competes, and the entries of each.
    candidates: int
    candidate_size: int
    groups: int
    max_splits: int
    # A split's units are a multiple of this.
    split_step: int

    @classmethod
    def of(cls, op: FusedSelectEntries, config: Config) -> "ScanShape":
        candidates = (op.candidates.top_k, op.candidates.block_size) if op.candidates else (0, 1)
        groups, splits = CPU_GROUPS, CPU_GROUPS
        if config.hardware.backend is not Backend.cpu:
            groups = GROUPS_PER_SM * config.hardware.compute_units
            splits = config.kernels.gpu.attention.compressed.indexer_splits
        return cls(op.keys.cache.ratio, op.top_k, op.block_size, *candidates, groups, splits, split_step=32)

    def items(self, tokens: int) -> int:
        return max(tokens, min(tokens * self.max_splits, self.groups))


def select_calls(op: FusedSelectEntries, context: StageContext) -> list[Call]:
    shape = ScanShape.of(op, context.config)
    splits = context.plan.transient("best of splits", 8 * op.top_k * shape.items(context.max_tokens(op)))
    candidates = Operand("const int32_t*"), context.optional_buffer(op.candidates)
    scan_operands: dict[str, Binding] = {
        "splits": (Operand("uint64_t*", Access.WRITE), splits),
        "keys": (row_cache_operand("rows"), row_buffers(op.keys, context)),
        "candidates": candidates,
    }
    scan = portable_call(_scan(op, shape, context.config), context, extra=scan_operands)

    size = _largest_round(MAX_SELECT_ROUND, lambda size: _top_k_bytes(op.top_k, size), context.config)
    select = Portable(
        "select_entries",
        {"shape": shape, "round": size},
        size=op.width,
        element=op.dtype,
        warps=SELECT_WARPS,
        shared_bytes=_top_k_bytes(op.top_k, size),
    )
    merge = portable_call(select, context, result=op, extra={"splits": (Operand("const uint64_t*"), splits)})
    return [replace(scan, writes_batch=False), merge]


def _scan(op: FusedSelectEntries, shape: ScanShape, config: Config) -> Portable:
    rows, rope, heads = RowLayout.of(op.keys.cache, config), op.keys.cache.rope, op.head_weights.width
    padded_heads = round_up(heads, 16)
    staged_heads = 16 if padded_heads % 32 else 32

    def shared_bytes(size: int) -> int:
        """Returns the size of ScanEntries::Shared on a GPU."""
        queries = padded_heads * (2 * rows.size + 16 + WORD_BYTES)
        staged = WORD_BYTES * staged_heads * (rows.size + 1)
        return round_up(queries + WORD_BYTES * rope.dims + max(staged, _top_k_bytes(op.top_k, size)), 16)

    size = _largest_round(MAX_SCAN_ROUND, shared_bytes, config)
    return Portable(
        "scan_entries",
        constants={
            "shape": shape,
            "rows": rows,
            "rotary": Rotary.of_config(rope),
            "heads": heads,
            "padded_heads": padded_heads,
            "staged_heads": staged_heads,
            "round": size,
        },
        operands={"q": op.q, "head_weights": op.head_weights},
        warps=SCAN_WARPS,
        shared_bytes=shared_bytes(size),
    )


def _top_k_bytes(top_k: int, size: int) -> int:
    """Returns sizeof(TopK), with rounds of this size (templates/common/top_k.h)."""
    fan = 32 if size > 4096 else 16
    return WORD_BYTES * (4 * top_k + size + fan * fan + fan)


def _largest_round(size: int, shared_bytes: Callable[[int], int], config: Config) -> int:
    if config.hardware.backend is not Backend.cpu:
        while size > MIN_ROUND and shared_bytes(size) > 1024 * (config.hardware.shared_kib - RESERVED_KIB):
            size //= 2
    return size
