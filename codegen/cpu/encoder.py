"""Lowers a vision encoder's fused ops for a CPU. Only attention needs a kernel that the decoder lacks."""

from collections.abc import Mapping
from dataclasses import dataclass

from luce.codegen.cpu.lowering import CpuLowering
from luce.codegen.cpu.project import tile_outputs
from luce.codegen.encoder.lowering import attention_operands
from luce.codegen.encoder.ops import CachedAttention
from luce.codegen.fusion.fused import NativeOp
from luce.codegen.kernel_spec import FLOATS_IN, FLOATS_OUT, KernelSpec, Operand
from luce.codegen.lowering.context import StageContext
from luce.codegen.plan import Call
from luce.models.graph import Value


@dataclass(frozen=True)
class EncoderAttention(KernelSpec):
    TEMPLATE = "encoder_attention"
    heads: int
    head_dim: int
    scale: float

    def operands(self) -> Mapping[str, Operand]:
        return {"out": FLOATS_OUT, "queries": FLOATS_IN, "kv": FLOATS_IN, "grid": Operand("const int32_t*")}

    def __str__(self) -> str:
        return f"{self.heads} heads of {self.head_dim}"


def native_calls(op: Value, context: StageContext) -> list[Call]:
    if isinstance(op, CachedAttention):
        spec = EncoderAttention(op.source.heads, op.source.head_dim, op.scale)
        return [context.plan.call(spec, **attention_operands(op, context))]
    return CpuLowering(context, tile_outputs(context.config)).calls(op) if isinstance(op, NativeOp) else []
