"""The specs of the kernels of DeltaNet and Mamba-2."""

from dataclasses import dataclass

from luce.codegen.constants import Partials
from luce.codegen.fusion.fused import LinearAttentionShape
from luce.codegen.gpu.specs.operands import RESULT, SOURCE, Operands
from luce.codegen.kernel_spec import FLOATS_IN, FLOATS_OUT, Access, KernelSpec, Operand


@dataclass(frozen=True)
class DeltaShape(LinearAttentionShape):
    chunked_threshold: int
    # The value heads that share one prepared chunk's keys and queries (gpu/tiles/delta_chunks.h).
    chunk_heads: int


_RECORD_MEMBERS = ("scratch", "tree_log")
_RECORDS = Operand("DeltaInputs<Shape>", members=_RECORD_MEMBERS)
_STATES = Operand("RecurrentState<Shape>", Access.UPDATE)


@dataclass(frozen=True)
class DeltaNetKernel(KernelSpec):
    shape: DeltaShape

    def __str__(self) -> str:
        return str(self.shape)


@dataclass(frozen=True)
class DeltaConv(DeltaNetKernel):
    TEMPLATE = "delta_conv"
    source: Partials
    eps: float

    def operands(self) -> Operands:
        return {
            "records": Operand("DeltaInputs<Shape>", Access.WRITE, _RECORD_MEMBERS),
            "x": SOURCE,
            "conv_state": Operand("ConvState<Shape>"),
            **dict.fromkeys(("conv_weights", "conv_bias", "decay", "dt_bias", "skip"), FLOATS_IN),
        }


@dataclass(frozen=True)
class DeltaRecurrent(DeltaNetKernel):
    TEMPLATE = "delta_recurrent"
    commit: bool

    def operands(self) -> Operands:
        conv_state = Operand("ConvState<Shape>", Access.UPDATE)
        return {"out": FLOATS_OUT, "states": _STATES, "conv_state": conv_state, "records": _RECORDS}


@dataclass(frozen=True)
class DeltaChunkPrepare(DeltaNetKernel):
    TEMPLATE = "delta_chunk_prepare"

    def operands(self) -> Operands:
        return {"chunks": Operand("PreparedChunks<Shape>", Access.WRITE), "records": _RECORDS}


@dataclass(frozen=True)
class DeltaChunkScan(DeltaNetKernel):
    TEMPLATE = "delta_chunk_scan"

    def operands(self) -> Operands:
        return {"out": FLOATS_OUT, "states": _STATES, "chunks": Operand("PreparedChunks<Shape>"), "records": _RECORDS}


@dataclass(frozen=True)
class GatedRmsNorm(DeltaNetKernel):
    TEMPLATE = "gated_rms_norm"
    source: Partials
    eps: float
    writes_fp32: bool
    outputs_only: bool = False

    def operands(self) -> Operands:
        return {**RESULT, "heads": FLOATS_IN, "x": SOURCE, "norm": FLOATS_IN}
