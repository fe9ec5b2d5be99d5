"""Matrices that read the same input become one GEMM, and each Linear becomes a view of its result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from luce.codegen.fusion.columns import COLUMN_ALIGNMENT, dense, in_runs_of, view
from luce.codegen.fusion.context import Fusion
from luce.codegen.fusion.fused import Embedding, Gemm, GroupedGemm
from luce.models.graph import Value
from luce.models.ops.elementwise import Scale, Softcap
from luce.models.ops.linear import BatchedLinear, Embed, Linear
from luce.models.ops.moe import ExpertLinear

# Every matrix is one more operand, and every call of a build has room for as many as its longest.
MAX_MERGED = 4
# Up to this many matrices are merged if those are all that read the input, as in an attention layer of DeepSeek V4.
MAX_MERGED_AT_ONCE = 7

AnyLinear = TypeVar("AnyLinear", Linear, ExpertLinear)


def embedding(op: Value, fusion: Fusion) -> Value | None:
    match op:
        case Embed():
            return Embedding(op.table, takes_given=op.takes_given)
        case Scale(x=Embed() as embed):
            return Embedding(embed.table, op.factor, embed.takes_given)
    return None


def merged_linears(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, Linear):
        return None
    x = dense(fusion[op.x])
    alone = Gemm(x, (op.weight,), (op.bias,), max_outputs=op.max_outputs)
    _fuse_epilogue(alone, op, fusion)
    if not _may_merge(op, fusion):
        return alone
    siblings = [user for user in fusion.users[op.x] if isinstance(user, Linear) and _may_merge(user, fusion)]
    linears = _next_group(siblings, fusion)
    gemm = Gemm(x, tuple(each.weight for each in linears), tuple(each.bias for each in linears))
    _view_results(gemm, linears, groups=1, fusion=fusion)
    return fusion[op]


def merged_expert_linears(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, ExpertLinear):
        return None
    siblings = [user for user in fusion.users[op.x] if isinstance(user, ExpertLinear) and user.routes is op.routes]
    linears = _next_group(siblings, fusion)
    matrices, biases = tuple(each.weight for each in linears), tuple(each.bias for each in linears)
    gemm = GroupedGemm(dense(fusion[op.x]), fusion[op.routes], matrices, biases)
    _view_results(gemm, linears, groups=op.routes.width, fusion=fusion)
    return fusion[op]


def batched_linear(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, BatchedLinear):
        return None
    x = in_runs_of(fusion[op.x], op.weight.inputs) if op.weight.matrices > 1 else dense(fusion[op.x])
    return Gemm(x, (op.weight,), (None,))


def _fuse_epilogue(gemm: Gemm, linear: Linear, fusion: Fusion) -> None:
    """Enters the GEMM with a scale, a softcap or both. A scale is not worth giving up a merged GEMM for."""
    user = fusion.sole_user(linear)
    if isinstance(user, Scale) and sum(isinstance(each, Linear) for each in fusion.users[linear.x]) == 1:
        gemm = fusion.fused[user] = replace(gemm, scale=user.factor)
        user = fusion.sole_user(user)
    if isinstance(user, Softcap):
        fusion.fused[user] = replace(gemm, softcap=user.cap)


def _may_merge(linear: Linear, fusion: Fusion) -> bool:
    """An export needs a buffer of its own, and an epilogue or `max_outputs` applies to all matrices of a GEMM."""
    return not (linear in fusion.exports or linear.max_outputs or isinstance(fusion.sole_user(linear), Softcap))


def _next_group(siblings: Sequence[AnyLinear], fusion: Fusion) -> list[AnyLinear]:
    """Matrices of an odd size go last, so that the results of the others stay aligned."""
    limit = MAX_MERGED_AT_ONCE if len(siblings) <= MAX_MERGED_AT_ONCE else MAX_MERGED
    waiting = [each for each in siblings if each not in fusion.fused][:limit]
    return sorted(waiting, key=lambda each: each.weight.outputs % COLUMN_ALIGNMENT != 0)


def _view_results(gemm: Value, linears: Sequence[AnyLinear], groups: int, fusion: Fusion) -> None:
    offset = 0
    for linear in linears:
        fusion.fused[linear] = view(gemm, offset, linear.weight.outputs, groups, gemm.width // groups)
        offset += linear.weight.outputs
