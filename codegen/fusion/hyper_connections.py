"""A hyper-connection becomes two ops, which take the place of the residual add and RMSNorm between two sublayers.

The first updates the streams and runs the split-K GEMM of their mixing weights. The second reduces its partials,
and sums and normalizes the streams.
"""

from dataclasses import replace

from luce.codegen.fusion.columns import dense
from luce.codegen.fusion.context import Fusion
from luce.codegen.fusion.fused import FusedCollapse, Mixing, ProjectStreams, UpdatedStreams
from luce.codegen.fusion.norms import is_token_norm
from luce.models.graph import Value
from luce.models.ops.hyper_connections import CollapseStreams, MixingWeights, UpdateStreams


def update_streams(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, UpdateStreams):
        return None
    next_mixing = _mixing_of(op, fusion)
    x, y, mixing = (dense(fusion[value]) for value in (op.x, op.y, op.mixing))
    return UpdatedStreams(ProjectStreams(x, op.streams, next_mixing.weight if next_mixing else None, y, mixing))


def mixing_weights(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, MixingWeights):
        return None
    collapse = next((user for user in fusion.users[op] if isinstance(user, CollapseStreams) and user.x is op.x), None)
    return Mixing(_fuse_collapse(collapse or CollapseStreams(op.x, op.streams, op), op, fusion))


def lagged_collapse(op: Value, fusion: Fusion) -> Value | None:
    """It needs no mixing weights, but computes those of the same streams for the sublayer's update."""
    if not isinstance(op, CollapseStreams) or op.mixing:
        return None
    mixing = _mixing_of(op.x, fusion)
    fused = _fuse_collapse(op, mixing, fusion)
    if mixing:
        fusion.fused[mixing] = Mixing(fused)
    return fusion[op]


def _mixing_of(streams: Value, fusion: Fusion) -> MixingWeights | None:
    return next((user for user in fusion.users[streams] if isinstance(user, MixingWeights)), None)


def _fuse_collapse(op: CollapseStreams, mixing: MixingWeights | None, fusion: Fusion) -> FusedCollapse:
    """Enters the op, and the RMSNorm after it. Returns the fused op that the sublayer reads."""
    x = dense(fusion[op.x])
    fused = FusedCollapse(x, op.streams, is_lagged=not op.mixing)
    if mixing:
        is_projected = isinstance(x, UpdatedStreams) and x.producer.arguments["weight"] is mixing.weight
        fused = replace(
            fused,
            projected=x.inputs["producer"] if is_projected else ProjectStreams(x, op.streams, mixing.weight),
            bias=mixing.bias,
            scales=mixing.scales,
            mixing_norm_eps=mixing.norm_eps,
            mixing_eps=mixing.eps,
            sinkhorn_iterations=mixing.sinkhorn_iterations,
        )
    fusion.fused[op] = fused
    if op in fusion.users and is_token_norm(norm := fusion.sole_user(op)):
        fused = fusion.fused[norm] = replace(fused, norm=norm.weight, norm_eps=norm.eps)
    return fused
