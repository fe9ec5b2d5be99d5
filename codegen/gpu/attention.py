"""Plans attention on a GPU: which of its two kernels runs, its KV splits, and its thread blocks."""

from dataclasses import dataclass

from luce.codegen.fusion.fused import FusedAttention
from luce.codegen.gpu import specs
from luce.codegen.gpu.functions import ANY_TOKENS, Function
from luce.codegen.gpu.layout import MBARRIER_BYTES, SEGMENT, SPLIT_TOKENS, mma_tokens, tile_tokens
from luce.codegen.plan import PAGE_TOKENS, round_up
from luce.conf.schema import Config
from luce.conf.schema.context import KvType
from luce.conf.schema.gpu_kernels import AttentionBlock
from luce.conf.schema.hardware import Matrix
from luce.models.kv_types import head_bytes, is_quantized

TRANSPOSED_HEAD_DIMS = (128, 256)
TRANSPOSED_WARPS = 8
# The transposed kernel gives each of its two warpgroups whole MMA fragments of queries.
QUERY_STEP = 16
# A pass of up to each of these token counts gets a transposed function with no more queries than it needs.
TRANSPOSED_TOKENS = (2, 8, 16)
# A prefill is split until it has about this many waves of thread blocks, so that a partial last wave costs little.
PREFILL_WAVES = 8
# More partial results than these would cost the merge kernel a third round of loads.
MAX_AUTOMATIC_SPLITS = 32


@dataclass(frozen=True)
class AttentionPlan:
    kernel: type[specs.Attention]
    heads: specs.Heads
    kv_split: specs.KvSplit

    def max_partials(self, tokens: int) -> int:
        """Returns the most partial results that one head has in any pass of up to so many tokens."""
        kv_split = self.kv_split
        small = (kv_split.splits + kv_split.exact_trees) * SPLIT_TOKENS
        return max(small, tokens, min(kv_split.prefill_partials, kv_split.splits * tokens))


def plan_attention(op: FusedAttention, ring_pages: int, config: Config) -> AttentionPlan:
    tuning = config.kernels.gpu.attention
    key, value = config.kv.types
    exact_trees = tuning.exact_trees and op.causal and not op.block_tokens
    split_settings = (op.causal, exact_trees, tuning.run_tiles, op.bidirectional_images)
    if not _is_transposed(op, config):
        heads = specs.Heads(op.heads, op.kv_heads, op.head_dim, key, value, tile_tokens(op.head_dim), ring_pages)
        partials = tuning.splits * SPLIT_TOKENS // 2
        kv_split = specs.KvSplit(tuning.splits, SPLIT_TOKENS, heads.tile_tokens, partials, *split_settings)
        return AttentionPlan(specs.Attention, heads, kv_split)

    units = config.hardware.compute_units
    fp16_accumulators = (
        tuning.transposed.fp16_accumulators and is_quantized(value) and not config.hardware.has_warpgroup_mma
    )
    heads = specs.Heads(op.heads, op.kv_heads, op.head_dim, key, value, PAGE_TOKENS, ring_pages, fp16_accumulators)
    splits = tuning.transposed.splits or max(1, min(MAX_AUTOMATIC_SPLITS, units // op.kv_heads))
    partials = PREFILL_WAVES * units * _max_queries(heads, config) // max(1, op.heads)
    kv_split = specs.KvSplit(splits, SPLIT_TOKENS, PAGE_TOKENS, partials, *split_settings)
    return AttentionPlan(specs.AttentionTransposed, heads, kv_split)


def attention_functions(name: str, spec: specs.Attention, config: Config) -> list[Function]:
    if isinstance(spec, specs.AttentionTransposed):
        return _transposed_functions(name, spec.heads, config)
    tuning = config.kernels.gpu.attention
    decode = _function(f"{name}_decode", tuning.decode_tokens, spec.heads, tuning.decode, config)
    prefill = _function(f"{name}_prefill", ANY_TOKENS, spec.heads, tuning.prefill, config)
    return [prefill] if decode.constants == prefill.constants else [decode, prefill]


def _is_transposed(op: FusedAttention, config: Config) -> bool:
    # A Megakernel with another block size cannot run it, and a token's result must not depend on its executor.
    suits_megakernel = not config.megakernel.enabled or config.megakernel.warps == TRANSPOSED_WARPS
    is_wanted = config.kernels.gpu.attention.transposed.enabled and suits_megakernel
    is_possible = config.hardware.matrix is Matrix.mma and op.head_dim in TRANSPOSED_HEAD_DIMS and not op.block_tokens
    return is_wanted and is_possible


def fp16_tile_bytes(heads: specs.Heads) -> int:
    return heads.tile_tokens * (2 * heads.head_dim + 16)


def staged_bytes(heads: specs.Heads, kind: KvType) -> int:
    """Returns the size of one tile in shared memory."""
    return heads.tile_tokens * head_bytes(kind, heads.head_dim) if is_quantized(kind) else fp16_tile_bytes(heads)


def _stage_bytes(heads: specs.Heads) -> int:
    return staged_bytes(heads, heads.key) + staged_bytes(heads, heads.value)


def _function(name: str, max_tokens: int, heads: specs.Heads, block: AttentionBlock, config: Config) -> Function:
    dequantized = sum(map(is_quantized, (heads.key, heads.value))) * fp16_tile_bytes(heads)
    stages = max(1, min(block.stages, (1024 * config.hardware.shared_kib - dequantized) // _stage_bytes(heads)))

    # A warp's share of a head is whole pairs of B fragments, and a small head gains nothing from being divided.
    min_warp_dim = max(2 * mma_tokens(config.hardware.matrix), 64)
    possible_dim_warps = [n for n in (1, 2, 4) if n == 1 or heads.head_dim % (n * min_warp_dim) == 0]
    dim_warps = max(n for n in possible_dim_warps if n <= block.dim_warps)
    query_warps = block.query_warps
    if heads.head_dim > SEGMENT:
        # The Q fragments of such a head alone take half of the registers that a thread has in a block of eight warps.
        dim_warps = possible_dim_warps[-1]
        query_warps = min(query_warps, 8 // dim_warps)
    return Function(
        name,
        max_tokens,
        query_warps * dim_warps,
        stages * _stage_bytes(heads) + dequantized,
        {"query_warps": query_warps, "dim_warps": dim_warps, "stages": stages},
        live_registers=heads.head_dim // 4 + heads.head_dim // dim_warps // 2,
        settings="kernels.gpu.attention",
    )


def _has_int8_queries(heads: specs.Heads, config: Config) -> bool:
    """A wgmma's results could be scaled for each 32 dimensions only by waiting for it, so Hopper keeps to fp16."""
    is_wanted = config.kernels.gpu.attention.transposed.int8_queries
    return is_wanted and is_quantized(heads.key) and not config.hardware.has_warpgroup_mma


def _transposed_bytes(heads: specs.Heads, queries: int, stages: int, config: Config) -> int:
    """Returns the shared memory with one buffer of P. A query has its Q, its P, and eight words for the softmax."""
    query_bytes = heads.head_dim * (1 if _has_int8_queries(heads, config) else 2) + 2 * heads.tile_tokens + 32
    return queries * query_bytes + stages * _stage_bytes(heads) + 32


def _ping_pong_bytes(heads: specs.Heads, queries: int, stages: int) -> int:
    """Returns what the ping-pong mainloop adds: a second buffer of P and of the reductions, and the mbarriers."""
    return queries * (2 * heads.tile_tokens + 16) + round_up((2 * stages + 3) * MBARRIER_BYTES, 16)


def _max_queries(heads: specs.Heads, config: Config) -> int:
    choices = range(QUERY_STEP, config.kernels.gpu.attention.transposed.max_queries + 1, QUERY_STEP)
    limit = 1024 * config.hardware.shared_kib
    return max((n for n in choices if _transposed_bytes(heads, n, 1, config) <= limit), default=QUERY_STEP)


def _transposed_functions(name: str, heads: specs.Heads, config: Config) -> list[Function]:
    largest = _max_queries(heads, config)
    needed = {round_up(tokens * heads.heads // heads.kv_heads, QUERY_STEP): tokens for tokens in TRANSPOSED_TOKENS}
    sizes = {queries: tokens for queries, tokens in needed.items() if queries < largest} | {largest: ANY_TOKENS}
    return [_transposed_function(name, tokens, heads, queries, config) for queries, tokens in sizes.items()]


def _transposed_function(name: str, max_tokens: int, heads: specs.Heads, queries: int, config: Config) -> Function:
    spare = 1024 * config.hardware.shared_kib - _transposed_bytes(heads, queries, 0, config)
    stages = max(1, min(config.kernels.gpu.attention.transposed.stages, spare // _stage_bytes(heads)))
    # A bulk copy cannot pad the rows of a 16-bit tile.
    ping_pong = config.hardware.has_warpgroup_mma and is_quantized(heads.key) and is_quantized(heads.value)
    ping_pong_bytes = _ping_pong_bytes(heads, queries, stages)
    ping_pong &= config.kernels.gpu.attention.transposed.ping_pong
    ping_pong &= stages > 1 and stages * _stage_bytes(heads) + ping_pong_bytes <= spare
    constants = {
        "queries": queries,
        "stages": stages,
        "ping_pong": ping_pong,
        "int8_queries": _has_int8_queries(heads, config),
        "warpgroup_mma": config.hardware.has_warpgroup_mma,
    }
    output_registers = queries * heads.head_dim // (32 * TRANSPOSED_WARPS)
    return Function(
        f"{name}_q{queries}",
        max_tokens,
        TRANSPOSED_WARPS,
        _transposed_bytes(heads, queries, stages, config) + ping_pong * ping_pong_bytes,
        constants,
        # Besides its output, a thread holds its scores and its share of their sums.
        live_registers=output_registers + queries // 4 + queries // 16,
        settings="kernels.gpu.attention.transposed",
    )
