"""A residual add becomes the prologue of the RMSNorm that reads it, as in vLLM's fused_add_rms_norm."""

from dataclasses import replace
from typing import TypeGuard

from luce.codegen.fusion.columns import COLUMN_ALIGNMENT, dense, in_runs_of
from luce.codegen.fusion.context import Fusion
from luce.codegen.fusion.fused import AddRmsNorm, Residual
from luce.codegen.program import GatherOutputs, LinkValue
from luce.models.graph import Add, Value
from luce.models.ops.elementwise import LearnedScale, Scale
from luce.models.ops.linear import Linear
from luce.models.ops.norms import RmsNorm


def is_token_norm(op: Value | None) -> TypeGuard[RmsNorm]:
    """Says whether the op is an RMSNorm, with a weight, over whole tokens."""
    if not isinstance(op, RmsNorm):
        return False
    return op.weight is not None and op.size == op.width and op.width % COLUMN_ALIGNMENT == 0


def residual_add_and_norm(op: Value, fusion: Fusion) -> Value | None:
    """Matches at the residual, because its other users need it before the pass reaches the norm."""
    norm = next(filter(is_token_norm, fusion.users[op]), None)
    if not norm or not (fused := _with_residual_add(op, norm, fusion)):
        return None
    fusion.fused[norm] = fused
    return Residual(fused)


def residual_add(op: Value, fusion: Fusion) -> Value | None:
    """The norm's kernel also serves a residual that a GEMM reads as it is, since it quantizes its result."""
    if op.width % COLUMN_ALIGNMENT or not any(isinstance(user, Linear) for user in fusion.users[op]):
        return None
    return _with_residual_add(op, None, fusion) if isinstance(op, Add) and is_token_norm(op.y) else None


def residual_add_before_link(op: Value, fusion: Fusion) -> Value | None:
    """The residual's norm is on the next device. The same kernel adds it here, so a cut changes no rounding."""
    if op.width % COLUMN_ALIGNMENT or not any(isinstance(user, LinkValue) for user in fusion.users[op]):
        return None
    return _with_residual_add(op, None, fusion)


def rms_norm(op: Value, fusion: Fusion) -> Value | None:
    if not is_token_norm(op):
        return None
    assert op.weight
    if not isinstance(op.x, GatherOutputs):
        return AddRmsNorm(in_runs_of(fusion[op.x], op.width), op.weight, op.eps)
    # The last residual add is needed only for the tokens that get logits, unless something else reads it.
    residual = op.x.x
    fused = _with_residual_add(residual, op, fusion) if fusion.sole_user(residual) else None
    return replace(fused or AddRmsNorm(dense(fusion[residual]), op.weight, op.eps), gathers_outputs=True)


def _with_residual_add(residual: Value, norm: RmsNorm | None, fusion: Fusion) -> AddRmsNorm | None:
    scale = None
    if isinstance(residual, LearnedScale):
        scale, residual = residual.weight, residual.x
    if not isinstance(residual, Add):
        return None
    weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    fused, sublayer = AddRmsNorm(dense(fusion[residual.x]), weight, eps, residual_scale=scale), residual.y
    if isinstance(sublayer, Scale):
        fused, sublayer = replace(fused, sublayer_scale=sublayer.factor), sublayer.x
    if is_token_norm(sublayer):
        fused, sublayer = replace(fused, post_norm_weight=sublayer.weight, post_norm_eps=sublayer.eps), sublayer.x
    return replace(fused, sublayer=dense(fusion[sublayer]))
