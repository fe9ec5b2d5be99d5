"""The two ops on either side of the experts' grouped GEMMs."""

from dataclasses import replace
from typing import Any

from luce.codegen.fusion.context import Fusion
from luce.codegen.fusion.fused import MoeCombine, MoeRoute
from luce.codegen.fusion.norms import is_token_norm
from luce.codegen.program import ReceivedRoutes
from luce.models.graph import Add, Mul, Value
from luce.models.ops.elementwise import Activation, Nonlinearity, Scale
from luce.models.ops.moe import CombineExperts, Route


def routing(op: Value, fusion: Fusion) -> Value | None:
    if isinstance(op, ReceivedRoutes):
        return op
    if not isinstance(op, Route):
        return None
    logits, logit_scale = (op.logits.x, op.logits.factor) if isinstance(op.logits, Scale) else (op.logits, 1.0)
    arguments: dict[str, Any] = op.arguments | {"logits": fusion[logits], "logit_scale": logit_scale}
    return MoeRoute(**arguments)


def combine(op: Value, fusion: Fusion) -> Value | None:
    """Matches the weighted sum alone, or `shared + routed` with an optional norm on each side."""
    if isinstance(op, CombineExperts):
        return MoeCombine(fusion[op.x], fusion[op.routes])
    if not isinstance(op, Add):
        return None
    shared, routed = op.x, op.y
    routed_norm = routed if is_token_norm(routed) else None
    if routed_norm:
        routed = routed_norm.x
    if not isinstance(routed, CombineExperts):
        return None
    fused = MoeCombine(fusion[routed.x], fusion[routed.routes])
    if routed_norm:
        fused = replace(fused, routed_norm=routed_norm.weight, eps=routed_norm.eps)
    if is_token_norm(shared) and fused.eps in (0, shared.eps):
        fused = replace(fused, shared_norm=shared.weight, eps=shared.eps)
        shared = shared.x
    match shared:
        case Mul(y=Activation(function=Nonlinearity.SIGMOID, width=1) as gate):
            return replace(fused, shared=fusion[shared.x], shared_gate=fusion[gate.x])
    return replace(fused, shared=fusion[shared])
