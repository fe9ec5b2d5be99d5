"""Plans latent attention on a GPU: its KV tile, its KV splits, and its thread blocks."""

from dataclasses import replace

from luce.codegen.fusion.fused import FusedLatentAttention
from luce.codegen.gpu import specs
from luce.codegen.gpu.attention import PREFILL_WAVES, AttentionPlan, fp16_tile_bytes, staged_bytes
from luce.codegen.gpu.functions import ANY_TOKENS, DIM_WARPS, Function
from luce.codegen.gpu.layout import SPLIT_TOKENS
from luce.codegen.plan import PAGE_TOKENS
from luce.conf.schema import Config
from luce.conf.schema.hardware import Matrix
from luce.errors import LuceError
from luce.models.kv_types import is_quantized
from luce.models.ops.latent_attention import row_type

# With the tail's partial result, these make seven full rounds of the merge kernel's loads.
MAX_AUTOMATIC_SPLITS = 118


def plan_latent_attention(op: FusedLatentAttention, ring_pages: int, config: Config) -> AttentionPlan:
    if config.megakernel.enabled and config.megakernel.warps < DIM_WARPS:
        raise LuceError(f"this model's latent attention needs {DIM_WARPS} warps; raise megakernel.warps")
    tuning, hardware, kind = config.kernels.gpu.attention, config.hardware, row_type(config.kv.types)
    fp16_accumulators = tuning.latent.fp16_accumulators and is_quantized(kind) and hardware.matrix is Matrix.mma
    heads = specs.Heads(op.heads, 1, op.head_dim, kind, kind, 32, ring_pages, fp16_accumulators, op.value_dim)
    query_warps = max(tuning.latent.decode_query_warps, tuning.latent.prefill_query_warps)
    if _shared_bytes(heads, query_warps, 1 + hardware.async_copy) > 1024 * hardware.shared_kib:
        heads = replace(heads, tile_tokens=16)
    # Without cp.async, a second block on each SM hides the first one's loads. One block is left for a token's tail.
    blocks = hardware.compute_units * (1 if hardware.async_copy else 2)
    kv_split = specs.KvSplit(
        splits=tuning.latent.splits or max(1, min(MAX_AUTOMATIC_SPLITS, blocks - 1)),
        split_tokens=SPLIT_TOKENS,
        tile_tokens=heads.tile_tokens,
        prefill_partials=PREFILL_WAVES * blocks * 16 * tuning.latent.prefill_query_warps // max(1, op.heads),
        causal=op.causal,
        exact_trees=tuning.exact_trees and op.causal,
        run_tiles=tuning.run_tiles * PAGE_TOKENS // heads.tile_tokens,
    )
    return AttentionPlan(specs.LatentAttention, heads, kv_split)


def latent_attention_functions(name: str, heads: specs.Heads, config: Config) -> list[Function]:
    tuning = config.kernels.gpu.attention
    decode = _function(f"{name}_decode", tuning.decode_tokens, heads, tuning.latent.decode_query_warps, config)
    prefill = _function(f"{name}_prefill", ANY_TOKENS, heads, tuning.latent.prefill_query_warps, config)
    return [replace(decode, max_tokens=ANY_TOKENS)] if decode.constants == prefill.constants else [decode, prefill]


def _shared_bytes(heads: specs.Heads, query_warps: int, stages: int) -> int:
    partial_scores = query_warps * DIM_WARPS * 16 * heads.tile_tokens * 4
    return stages * staged_bytes(heads, heads.key) + is_quantized(heads.key) * fp16_tile_bytes(heads) + partial_scores


def _function(name: str, max_tokens: int, heads: specs.Heads, query_warps: int, config: Config) -> Function:
    spare = 1024 * config.hardware.shared_kib - _shared_bytes(heads, query_warps, 0)
    max_stages = config.kernels.gpu.attention.latent.stages if config.hardware.async_copy else 1
    stages = max(1, min(max_stages, spare // staged_bytes(heads, heads.key)))
    return Function(
        name,
        max_tokens,
        query_warps * DIM_WARPS,
        _shared_bytes(heads, query_warps, stages),
        {"query_warps": query_warps, "stages": stages},
        # A thread holds its share of Q in fp16, and of the output and the scores in fp32.
        live_registers=(heads.head_dim // 4 + heads.latent_value_dim // 2) // DIM_WARPS + heads.tile_tokens // 2,
        settings="kernels.gpu.attention.latent",
    )
