"""Attention absorbs the QK-norm and RoPE before it and the gate after it."""

from dataclasses import dataclass, replace

from luce.codegen.constants import NO_ROTARY, Rotary
from luce.codegen.fusion.columns import COLUMN_ALIGNMENT, as_view, dense, in_one_buffer
from luce.codegen.fusion.context import Fusion
from luce.codegen.fusion.fused import FusedAttention, OutputGate, QkvColumns
from luce.codegen.portable import Portable
from luce.models.graph import Mul, Value
from luce.models.ops.attention import Attention, Rope, StoredKv, StoreKv
from luce.models.ops.columns import View
from luce.models.ops.elementwise import Activation, Nonlinearity
from luce.models.ops.norms import RmsNorm
from luce.models.tensor import Tensor


@dataclass(frozen=True)
class AttentionInputs:
    """The projections that feed an attention op, and what is done to their heads on the way."""

    q: Value | None
    k: Value
    v: Value
    q_norm: Tensor | None
    k_norm: Tensor | None
    value_norm: bool
    eps: float
    rotary: Rotary
    frequency_factors: Tensor | None

    @classmethod
    def of(cls, op: Attention | StoreKv) -> "AttentionInputs":
        """Looks back through RoPE and the head norms, as far as the kernels can apply them."""
        q_and_k = {"q": op.q, "k": op.k} if isinstance(op, Attention) else {"k": op.k}
        if isinstance(op.k, StoredKv):
            del q_and_k["k"]
        rotary, factors = NO_ROTARY, None
        ropes = {name: x for name, x in q_and_k.items() if isinstance(x, Rope) and x.head_dim == op.head_dim}
        if len(ropes) == len(q_and_k) and len({(x.config, x.frequency_factors) for x in ropes.values()}) == 1:
            rope = next(iter(ropes.values()))
            rotary, factors = Rotary.of(rope), rope.frequency_factors
            q_and_k = {name: x.x for name, x in ropes.items()}

        # The kernels apply one epsilon, a weight to q and k, and none to v.
        inputs = {"k": op.k, **q_and_k, "v": op.v}
        norms: dict[str, RmsNorm] = {}
        eps = 0.0
        for name, x in inputs.items():
            if not isinstance(x, RmsNorm) or x.size != op.head_dim:
                continue
            if (x.weight is None) == (name == "v") and eps in (0, x.eps):
                norms[name], eps = x, x.eps
        inputs |= {name: norm.x for name, norm in norms.items()}
        weights = {name: norm.weight for name, norm in norms.items()}
        q_norm, k_norm = weights.get("q"), weights.get("k")
        return cls(inputs.get("q"), inputs["k"], inputs["v"], q_norm, k_norm, "v" in norms, eps, rotary, factors)


def attention(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, Attention | StoreKv):
        return None
    inputs = AttentionInputs.of(op)
    # An op that only stores has no queries, and their columns are never read.
    q, k, v = (as_view(fusion[x]) for x in (inputs.q or inputs.k, inputs.k, inputs.v))
    if isinstance(op.k, StoredKv):  # Likewise for the keys and values of an op that only reads.
        k = v = q = q if _head_stride(q, op.head_dim) else as_view(dense(q))
    elif not (q.x is k.x is v.x and _head_stride(q, op.head_dim) and k.groups == v.groups == 1):
        q, k, v = in_one_buffer([q, k, v])
    fused = FusedAttention(
        qkv=k.x,
        columns=QkvColumns(q.offset, _head_stride(q, op.head_dim), k.offset, v.offset),
        heads=0,
        kv_heads=op.k.width // op.head_dim,
        head_dim=op.head_dim,
        q_norm=inputs.q_norm,
        k_norm=inputs.k_norm,
        value_norm=inputs.value_norm,
        eps=inputs.eps,
        rotary=inputs.rotary,
        frequency_factors=inputs.frequency_factors,
        shared_cache=op.shared_cache,
        ring_window=op.ring_window,
    )
    if isinstance(op, StoreKv):
        return fused
    return replace(
        fused,
        heads=op.heads,
        softmax_scale=op.softmax_scale,
        window=op.window,
        causal=op.causal,
        block_mask=op.block_mask and fusion[op.block_mask],
        block_tokens=op.block_tokens,
        sinks=op.sinks,
        temperature=op.temperature,
        writes_kv=op.writes_kv,
        bidirectional_images=op.bidirectional_images,
    )


def output_gate(op: Value, fusion: Fusion) -> Value | None:
    if not (isinstance(op, Mul) and isinstance(op.x, Attention) and isinstance(op.y, Activation)):
        return None
    fused, gates = fusion[op.x], as_view(fusion[op.y.x])
    assert isinstance(fused, FusedAttention)
    if fusion.sole_user(op.x) is not op or gates.x is not fused.qkv:
        return None
    if op.y.function is Nonlinearity.SOFTPLUS and gates.size == gates.width == fused.heads:
        return replace(fused, gate=OutputGate(per_head=True, offset=gates.offset, stride=1))
    stride = _head_stride(gates, fused.head_dim)
    is_aligned = gates.offset % COLUMN_ALIGNMENT == stride % COLUMN_ALIGNMENT == 0
    if op.y.function is Nonlinearity.SIGMOID and gates.width == fused.width and stride and is_aligned:
        return replace(fused, gate=OutputGate(elementwise=True, offset=gates.offset, stride=stride))
    return None


def rope(op: Value, fusion: Fusion) -> Value | None:
    """A RoPE that attention does not absorb runs as a portable op, on the same constants."""
    if not isinstance(op, Rope):
        return None
    constants = {"width": op.width, "head_dim": op.head_dim, "rotary": Rotary.of(op)}
    return Portable("rope", constants, {"x": fusion[op.x], "frequency_factors": op.frequency_factors}, op.width)


def _head_stride(heads: View, head_dim: int) -> int:
    """Returns the distance between the view's heads, or 0 if they are not evenly spaced."""
    if heads.groups == 1:
        return head_dim
    return heads.stride if heads.size == head_dim else 0
