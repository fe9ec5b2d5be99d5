"""The fusion patterns of a vision encoder. A CPU shares the decoder's GEMM and norms, and a GPU has its own GEMM."""

from dataclasses import replace
from functools import partial

from luce.codegen.encoder.ops import (
    GRID_OPERAND,
    PIXELS,
    CachedAttention,
    Combine,
    EpilogueGemm,
    StoreQkv,
    patch_bytes,
)
from luce.codegen.fusion import PATTERNS, Pattern
from luce.codegen.fusion.columns import copy_side_by_side, dense, view_or_concat
from luce.codegen.fusion.context import Fusion
from luce.codegen.portable import Operand, Portable, RawWeights, Scratch
from luce.models.graph import Add, Dtype, Mul, Value
from luce.models.ops.elementwise import Activation, Nonlinearity
from luce.models.ops.linear import Linear
from luce.models.ops.norms import RmsNorm
from luce.models.ops.vision import AxialLayout, AxialPositions, AxialRope, InterpolatedPositions, Patches

EPILOGUE_ACTIVATIONS = (Nonlinearity.GELU, Nonlinearity.GELU_TANH, Nonlinearity.SILU)


def encoder_patterns(chunk_tokens: int, *, on_cpu: bool) -> tuple[Pattern, ...]:
    own = (partial(patches, chunk_tokens), position_embeddings, store_qkv, cached_attention)
    return (*own, *PATTERNS) if on_cpu else (*own, view_or_concat, fp16_gemm, activation_epilogue, combining_epilogue)


def patches(chunk_tokens: int, op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, Patches):
        return None
    pixels = Scratch(PIXELS, chunk_tokens * patch_bytes(op.size), "uint8_t", writable=False)
    constants = {"width": op.width, "size": op.size, "patch_bytes": patch_bytes(op.size)}
    return Portable("patches", constants, {"pixels": pixels}, op.width)


def position_embeddings(op: Value, fusion: Fusion) -> Value | None:
    match op:
        case InterpolatedPositions():
            template, size = "interpolated_positions", {"side": op.side}
        case AxialPositions():
            template, size = "axial_positions", {"positions": op.positions}
        case _:
            return None
    operands: dict[str, Operand] = {"x": fusion[op.x], "table": RawWeights(op.table), "grid": GRID_OPERAND}
    return Portable(template, {"width": op.width, "format": op.table.type, **size}, operands, op.width)


def store_qkv(op: Value, fusion: Fusion) -> Value | None:
    """Absorbs the RoPE of the queries and the keys, and before it any RMSNorm of each head."""
    if not isinstance(op, StoreQkv):
        return None
    caches, q, k = op.to, op.q, op.k
    base, layout = 0.0, AxialLayout.SPLIT_PAIRS
    if isinstance(q, AxialRope) and isinstance(k, AxialRope):
        assert (q.base, q.layout) == (k.base, k.layout)
        base, layout, q, k = q.base, q.layout, q.x, k.x
    constants = {"heads": caches.heads, "head_dim": caches.head_dim, "in_fp16": caches.element is Dtype.FP16}
    rope = {"rope_base": base, "rope_layout": layout}
    operands: dict[str, Operand | None] = {"queries": caches.queries, "kv": caches.kv, "grid": GRID_OPERAND}
    epsilons = {}
    for name, x in {"q": q, "k": k, "v": op.v}.items():
        norm = x if isinstance(x, RmsNorm) and x.size == caches.head_dim else None
        operands |= {name: fusion[norm.x if norm else x], f"{name}_weight": norm.weight if norm else None}
        epsilons[f"{name}_eps"] = norm.eps if norm else 0.0
    shared_bytes = Dtype.FLOAT.itemsize * (caches.head_dim + 3 * caches.heads)
    return Portable("store_qkv", {**constants, **rope, **epsilons}, operands, shared_bytes=shared_bytes)


def cached_attention(op: Value, fusion: Fusion) -> Value | None:
    return op if isinstance(op, CachedAttention) else None


def fp16_gemm(op: Value, fusion: Fusion) -> Value | None:
    return EpilogueGemm(_in_fp16(op.x, fusion), op.weight, op.bias) if isinstance(op, Linear) else None


def activation_epilogue(op: Value, fusion: Fusion) -> Value | None:
    if not (isinstance(op, Activation) and op.function in EPILOGUE_ACTIVATIONS):
        return None
    gemm = _open_epilogue(op.x, fusion)
    return replace(gemm, activation=op.function) if gemm and not gemm.activation else None


def combining_epilogue(op: Value, fusion: Fusion) -> Value | None:
    """Fuses a residual add, or a gated MLP's product, into the GEMM of its second operand."""
    if not (isinstance(op, Add | Mul) and op.x.width == op.y.width and (gemm := _open_epilogue(op.y, fusion))):
        return None
    return replace(gemm, combine=Combine.ADD if isinstance(op, Add) else Combine.MULTIPLY, other=dense(fusion[op.x]))


def _open_epilogue(value: Value, fusion: Fusion) -> EpilogueGemm | None:
    gemm = fusion[value]
    return gemm if isinstance(gemm, EpilogueGemm) and not gemm.other and fusion.sole_user(value) else None


def _in_fp16(value: Value, fusion: Fusion) -> Value:
    """A value that only GEMMs read is stored in fp16 by its producer. Any other is converted by a copy."""
    producer = fusion[value]
    if producer.dtype is Dtype.FP16:
        return producer
    only_gemms_read = all(isinstance(user, Linear) for user in fusion.users[value]) and value not in fusion.exports
    if only_gemms_read and isinstance(producer, Portable | EpilogueGemm | CachedAttention):
        fusion.fused[value] = replace(producer, element=Dtype.FP16)
        return fusion[value]
    copy = copy_side_by_side([producer])
    assert isinstance(copy, Portable)
    return replace(copy, element=Dtype.FP16)
