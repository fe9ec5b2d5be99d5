"""Latent attention absorbs the latent's RMSNorm and the RoPE before it, and reads its inputs through their views."""

from dataclasses import replace

from luce.codegen.constants import Rotary
from luce.codegen.fusion.context import Fusion
from luce.codegen.fusion.fused import FusedLatentAttention
from luce.codegen.fusion.norms import is_token_norm
from luce.models.graph import Value
from luce.models.ops.attention import Rope
from luce.models.ops.latent_attention import LatentAttention


def latent_attention(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, LatentAttention):
        return None
    inputs, fused = dict(op.inputs), FusedLatentAttention(**op.arguments)
    rotated = [name for name in ("q_rope", "k_rope") if name in inputs]
    ropes = {name: x for name in rotated if isinstance(x := inputs[name], Rope) and _is_plain(x, op.k_rope.width)}
    if len(ropes) == len(rotated) and len({rope.config for rope in ropes.values()}) == 1:
        fused = replace(fused, rotary=Rotary.of(ropes["k_rope"]))
        inputs |= {name: rope.x for name, rope in ropes.items()}
    if is_token_norm(norm := op.latent):
        fused = replace(fused, norm=norm.weight, norm_eps=norm.eps)
        inputs["latent"] = norm.x
    return fused.with_inputs({name: fusion[x] for name, x in inputs.items()})


def _is_plain(rope: Rope, head_dim: int) -> bool:
    return rope.head_dim == head_dim and not rope.frequency_factors
