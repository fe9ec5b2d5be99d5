"""Describes and calls the two kernels of a hyper-connection, which have the same constants on every back end."""

from collections.abc import Mapping
from dataclasses import dataclass

from luce.codegen.constants import InputLayout
from luce.codegen.fusion import fused
from luce.codegen.kernel_spec import FLOATS_IN, FLOATS_OUT, KernelSpec, Operand
from luce.codegen.lowering.context import StageContext
from luce.codegen.plan import Argument, Call, ceil_div, round_up
from luce.models.graph import Dtype
from luce.models.ops.hyper_connections import Streams

# The columns of each stream that make one split of the mixing GEMM's K (templates/common/stream_mixing.h).
STREAM_SPLIT_COLUMNS = 128


@dataclass(frozen=True)
class StreamKernel(KernelSpec):
    streams: Streams
    # The rows of the mixing matrix, or 0 if there is none.
    outputs: int
    x: InputLayout
    outputs_only: bool

    def __str__(self) -> str:
        return f"{self.streams.count} streams of {self.streams.size}"


@dataclass(frozen=True)
class ProjectStreams(StreamKernel):
    TEMPLATE = "project_streams"
    updates: bool
    y: InputLayout

    def operands(self) -> Mapping[str, Operand]:
        inputs = {"x": Operand("Input<X>"), "y": Operand("Input<Y>"), "mixing": FLOATS_IN, "weight": FLOATS_IN}
        return {"out": FLOATS_OUT, "partials": FLOATS_OUT, **inputs}


@dataclass(frozen=True)
class CollapseStreams(StreamKernel):
    TEMPLATE = "collapse_streams"
    is_lagged: bool
    mixing_norm_eps: float
    mixing_eps: float
    sinkhorn_iterations: int
    has_norm: bool
    norm_eps: float
    writes_mixing: bool
    writes_fp32: bool

    def operands(self) -> Mapping[str, Operand]:
        inputs = dict.fromkeys(("partials", "bias", "scales", "norm"), FLOATS_IN)
        return {"out_fp32": FLOATS_OUT, "mixing": FLOATS_OUT, "x": Operand("Input<X>"), **inputs}


def project_call(op: fused.ProjectStreams, context: StageContext) -> Call:
    outputs, updated = op.weight.outputs if op.weight else 0, context.second_result(op)
    spec = ProjectStreams(
        op.streams,
        outputs,
        context.input_layout(op.x),
        outputs_only=op in context.on_outputs,
        updates=updated is not None,
        y=context.input_layout(op.y or op.x),
    )
    partials = None
    if outputs:
        floats = ceil_div(op.streams.size, STREAM_SPLIT_COLUMNS) * round_up(1 + outputs, 4) * context.max_tokens(op)
        partials = context.bind(op, context.plan.transient("mixing partials", Dtype.FLOAT.itemsize * floats))
    return context.plan.call(
        spec,
        "update_streams" if updated else "project_streams",
        out=context.output(updated, "streams") if updated else None,
        partials=partials,
        x=context.buffer(op.x),
        y=context.optional_buffer(op.y),
        mixing=context.optional_buffer(op.mixing),
        weight=context.plan.floats(op.weight),
    )


def collapse_call(
    op: fused.FusedCollapse, context: StageContext, kernel: type[CollapseStreams], **result: Argument
) -> Call:
    """`result` has the back end's outputs, of which `out_fp32` is one."""
    floats, mixing = context.plan.floats, context.second_result(op)
    spec = kernel(
        op.streams,
        op.bias.size if op.bias else 0,
        context.input_layout(op.x),
        outputs_only=op in context.on_outputs,
        is_lagged=op.is_lagged,
        mixing_norm_eps=op.mixing_norm_eps,
        mixing_eps=op.mixing_eps,
        sinkhorn_iterations=op.sinkhorn_iterations,
        has_norm=op.norm is not None,
        norm_eps=op.norm_eps,
        writes_mixing=mixing is not None,
        writes_fp32=result["out_fp32"] is not None,
    )
    return context.plan.call(
        spec,
        **result,
        mixing=context.output(mixing, "mixing weights") if mixing else None,
        x=context.buffer(op.x),
        partials=context.optional_buffer(op.projected),
        bias=floats(op.bias),
        scales=floats(op.scales),
        norm=floats(op.norm),
    )
