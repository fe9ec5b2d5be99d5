"""Lowers Gated DeltaNet and Mamba-2, which share their GPU kernels (templates/common/linear_attention.h)."""

from luce.codegen.fusion.fused import FusedLinearAttention
from luce.codegen.gpu import specs
from luce.codegen.gpu.activations import Activations
from luce.codegen.gpu.functions import largest_divisor
from luce.codegen.gpu.layout import CHUNK_TOKENS, SEGMENT, chunk_bytes
from luce.codegen.lowering.context import StageContext
from luce.codegen.plan import Call
from luce.errors import LuceError
from luce.models.graph import FP32_BYTES

KEY_DIMS = (32, 64, 128, 256)
# One warp prepares a chunk for at most this many of Mamba-2's heads.
MAX_CHUNK_HEADS = 8


def linear_attention_calls(op: FusedLinearAttention, context: StageContext, activations: Activations) -> list[Call]:
    """Short chains and trees take the recurrent kernel, and long chains the two chunked ones."""
    plan, shape, tokens = context.plan, _shape(op, context), context.max_tokens(op)
    source, x, rule = context.layout(op.x), context.buffer(op.x), _rule_name(op)
    conv_state, states = context.caches(op)
    records = {
        "scratch": plan.transient("records", tokens * _record_bytes(op)),
        "tree_log": context.tree_log(op, _record_bytes(op)),
    }
    max_chunks = shape.value_heads // shape.chunk_heads * (tokens // CHUNK_TOKENS + tokens // shape.chunked_threshold)
    chunks = plan.transient("chunks", max_chunks * chunk_bytes(shape.key_dim, shape.chunk_heads))
    heads = plan.transient(f"{rule} heads", FP32_BYTES * tokens * op.width)
    result = activations.result(op, "linear attention")
    convolve = plan.call(
        specs.DeltaConv(shape, source, op.eps),
        f"{rule}_conv",
        records=records,
        x=x,
        conv_state=conv_state,
        conv_weights=plan.floats(op.conv_weight),
        conv_bias=plan.floats(op.conv_bias),
        decay=plan.floats(op.decay),
        dt_bias=plan.floats(op.dt_bias),
        skip=plan.floats(op.skip),
    )
    scanned = {"out": heads, "states": states}
    recurrent = specs.DeltaRecurrent(shape, commit=False)
    gated_norm = specs.GatedRmsNorm(shape, source, op.eps, writes_fp32=result["out_fp32"] is not None)
    return [
        convolve,
        plan.call(recurrent, f"{rule}_recurrent", **scanned, conv_state=conv_state, records=records),
        plan.call(specs.DeltaChunkPrepare(shape), f"{rule}_chunk_prepare", chunks=chunks, records=records),
        plan.call(specs.DeltaChunkScan(shape), f"{rule}_chunk_scan", **scanned, chunks=chunks, records=records),
        plan.call(gated_norm, **result, heads=heads, x=x, norm=plan.floats(op.norm_weight)),
    ]


def replay_call(op: FusedLinearAttention, context: StageContext) -> Call:
    conv_state, states = context.caches(op)
    records = {"scratch": None, "tree_log": context.tree_log(op, _record_bytes(op))}
    spec, name = specs.DeltaRecurrent(_shape(op, context), commit=True), f"{_rule_name(op)}_commit"
    return context.plan.call(spec, name, out=None, states=states, conv_state=conv_state, records=records)


def _rule_name(op: FusedLinearAttention) -> str:
    return "mamba" if op.shape.is_mamba else "delta"


def _shape(op: FusedLinearAttention, context: StageContext) -> specs.DeltaShape:
    shape = op.shape
    if shape.key_dim not in KEY_DIMS:
        what = "Mamba-2 states" if shape.is_mamba else "DeltaNet heads"
        sizes = ", ".join(map(str, KEY_DIMS))
        raise LuceError(f"this model's {what} have size {shape.key_dim}; use a model whose {what} are one of {sizes}")
    if shape.norm_size < SEGMENT and SEGMENT % shape.norm_size:
        raise LuceError(
            f"this model's Mamba-2 groups have {shape.norm_size} values, and a GPU needs a power of two "
            f"or at least {SEGMENT}; use another model, or hardware=cpu"
        )
    # DeltaNet solves a triangular system for each head, which one warp should not do for several.
    chunk_heads = largest_divisor(shape.value_heads // shape.key_heads, MAX_CHUNK_HEADS) if shape.is_mamba else 1
    threshold = context.config.kernels.gpu.chunks.threshold_tokens
    return specs.DeltaShape(**vars(shape), chunked_threshold=threshold, chunk_heads=chunk_heads)


def _record_bytes(op: FusedLinearAttention) -> int:
    """A token's record has its channels before and after the convolution, and its gates (gpu/tiles/delta.h)."""
    return FP32_BYTES * (2 * op.conv_weight.outputs + 4 * op.shape.value_heads)
