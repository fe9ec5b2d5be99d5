"""The ops that keep a state. Gated DeltaNet and Mamba-2 share their kernels, which read all inputs from one buffer."""

from collections.abc import Sequence
from math import lcm

from luce.codegen.fusion.columns import COLUMN_ALIGNMENT, as_view, dense, in_one_buffer, parts_of, view
from luce.codegen.fusion.context import Fusion
from luce.codegen.fusion.fused import Columns, FusedLinearAttention, LinearAttentionColumns, LinearAttentionShape
from luce.codegen.portable import Operands, Portable, TreeLog
from luce.models.graph import Dtype, Value
from luce.models.ops.columns import View
from luce.models.ops.delta_net import GatedDeltaNet
from luce.models.ops.mamba import Mamba2
from luce.models.ops.short_conv import GatedShortConv
from luce.models.ops.states import conv_state


def delta_net(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, GatedDeltaNet):
        return None
    key_size = op.key_heads * op.head_dim
    q, k, v = _split(op.qkv, [key_size, key_size, op.width], fusion)
    x, columns = _locate([q, k, v, fusion[op.z]], [fusion[op.beta], fusion[op.alpha]], op.head_dim)
    shape = LinearAttentionShape(
        is_mamba=False,
        key_heads=op.key_heads,
        value_heads=op.value_heads,
        key_dim=op.head_dim,
        value_dim=op.head_dim,
        conv_kernel=op.conv_weight.inputs,
        grouped_heads=op.grouped_heads,
        columns=columns,
    )
    return FusedLinearAttention(x, shape, op.conv_weight, op.decay, op.dt_bias, op.norm_weight, op.eps)


def mamba(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, Mamba2):
        return None
    key_size, head_dim = op.groups * op.state_size, op.width // op.heads
    v, k, q = _split(op.xbc, [op.width, key_size, key_size], fusion)
    x, columns = _locate([q, k, v, fusion[op.z]], [fusion[op.dt]] * 2, lcm(op.state_size, head_dim))
    shape = LinearAttentionShape(
        is_mamba=True,
        key_heads=op.groups,
        value_heads=op.heads,
        key_dim=op.state_size,
        value_dim=head_dim,
        conv_kernel=op.conv_weight.inputs,
        grouped_heads=True,
        columns=columns,
    )
    weights = op.conv_weight, op.decay, op.dt_bias, op.norm_weight
    return FusedLinearAttention(x, shape, *weights, op.eps, op.conv_bias, op.skip)


def short_conv(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, GatedShortConv):
        return None
    operands: Operands = {
        **{name: fusion[value] for name, value in op.inputs.items()},
        "weight": op.weight,
        "conv_state": conv_state(op.weight),
        "tree_log": TreeLog(Dtype.FLOAT.itemsize * op.width),
    }
    constants = {"width": op.width, "conv_kernel": op.weight.inputs}
    return Portable("gated_short_conv", constants, operands, op.width, warps=8)


def _split(x: Value, sizes: Sequence[int], fusion: Fusion) -> list[Value]:
    """Cuts `x` into parts of these sizes. Where it is their concatenation, nothing is copied."""
    if [part.width for part in parts_of(x)] == sizes:
        return [fusion[part] for part in parts_of(x)]
    whole = fusion[x]
    if isinstance(whole, View) and whole.groups > 1:
        whole = dense(whole)
    return [view(whole, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def _locate(vectors: Sequence[Value], gates: Sequence[Value], run: int) -> tuple[Value, LinearAttentionColumns]:
    """Finds q, k, v and z, and then beta and alpha, in one buffer. They are copied to one if they have to be.

    The kernels take any `run` columns of a vector to be contiguous, from a multiple of `run` on.
    """

    def is_aligned(vector: View) -> bool:
        has_whole_runs = vector.groups == 1 or vector.size % run == 0
        return has_whole_runs and vector.offset % COLUMN_ALIGNMENT == vector.stride % COLUMN_ALIGNMENT == 0

    views = [as_view(each) for each in (*vectors, *gates)]
    if any(each.x is not views[0].x for each in views) or not all(map(is_aligned, views[: len(vectors)])):
        views = in_one_buffer(views)
    return views[0].x, LinearAttentionColumns(*(Columns(each.offset, each.size, each.stride) for each in views))
