"""Plans and calls DeepSeek V4's attention on a GPU: a kernel over the KV splits, and one that merges them."""

from dataclasses import replace
from math import e, log2

from luce.codegen.fusion.fused import OutputGate
from luce.codegen.fusion.fused_rows import FusedCompressedAttention
from luce.codegen.gpu import specs
from luce.codegen.gpu.activations import Activations
from luce.codegen.gpu.functions import COMPRESSED_TILE_KEYS, DIM_WARPS
from luce.codegen.gpu.layout import SEGMENT, SPLIT_TOKENS
from luce.codegen.lowering.compressed_attention import CompressedAttentionKernel, KeyRule, attention_inputs
from luce.codegen.lowering.context import StageContext
from luce.codegen.plan import Call, ceil_div
from luce.conf.schema import Config
from luce.conf.schema.context import KvType
from luce.errors import LuceError
from luce.models.graph import FP16_BYTES, FP32_BYTES


def compressed_attention_calls(
    op: FusedCompressedAttention, context: StageContext, activations: Activations
) -> list[Call]:
    plan, common = context.plan, CompressedAttentionKernel.of(op, context)
    _require_runnable(op, context.config)
    heads = specs.Heads(op.heads, 1, op.head_dim, KvType.f16, KvType.f16, COMPRESSED_TILE_KEYS, 0)
    heads, kv_split = replace(heads, latent_value_dim=op.head_dim), _kv_split(common.keys, context.config)
    partials = max(kv_split.splits * SPLIT_TOKENS, kv_split.prefill_partials, context.max_tokens(op))
    splits = {
        "partial_out": plan.transient("partial attention", FP16_BYTES * partials * op.width),
        "lse": plan.transient("lse", FP32_BYTES * partials * op.heads),
    }
    attend = specs.CompressedAttention(
        **vars(common), heads=heads, kv_split=kv_split, log2_scale=log2(e) / op.head_dim**0.5
    )
    result = activations.result(op, "attention", activations.unpadded_groups(op))
    merge = specs.CompressedAttentionMerge(
        heads,
        kv_split,
        specs.ABSENT,
        OutputGate(),
        writes_fp32=result["out_fp32"] is not None,
        has_sinks=True,
        keys=common.keys,
        rotary=common.rotary,
    )
    return [
        plan.call(attend, out=splits, **attention_inputs(op, context)),
        plan.call(merge, **result, splits=splits, x=None, sinks=plan.floats(op.sinks)),
    ]


def _kv_split(keys: KeyRule, config: Config) -> specs.KvSplit:
    splits = config.kernels.gpu.attention.compressed.splits
    if keys.top_k or not keys.ratio:  # The number of keys is then bounded.
        splits = min(splits, ceil_div(keys.window + keys.top_k, COMPRESSED_TILE_KEYS))
    return specs.KvSplit(
        splits,
        SPLIT_TOKENS,
        COMPRESSED_TILE_KEYS,
        prefill_partials=config.hardware.compute_units,
        causal=keys.causal,
        exact_trees=False,  # They are exact without a tail.
        run_tiles=1,
    )


def _require_runnable(op: FusedCompressedAttention, config: Config) -> None:
    if config.megakernel.enabled and config.megakernel.warps < DIM_WARPS:
        raise LuceError(f"this model's attention needs {DIM_WARPS} warps; raise megakernel.warps")
    # A lane rotates eight channels of the head's last segment.
    rotated = op.rows.cache.rope.dims
    if op.head_dim > 2 * SEGMENT or rotated % 8 or rotated > (op.head_dim - 1) % SEGMENT + 1:
        raise LuceError(f"no GPU kernel has heads of {op.head_dim} with RoPE on {rotated} channels; use hardware=cpu")
