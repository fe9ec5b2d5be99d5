"""The specs of the kernels that work on each token alone: the embedding, RMSNorm, quantization and activations."""

from dataclasses import dataclass

from gguf import GGMLQuantizationType

from luce.codegen.constants import InputLayout, Partials
from luce.codegen.gpu.specs.operands import RESULT, SOURCE, Operands
from luce.codegen.kernel_spec import FLOATS_IN, FLOATS_OUT, PACKED_MATRIX, KernelSpec, Operand
from luce.codegen.lowering import hyper_connections
from luce.models.ops.elementwise import SwigluClamp


@dataclass(frozen=True)
class Embed(KernelSpec):
    TEMPLATE = "embed"
    format: GGMLQuantizationType
    vocab_size: int
    width: int
    scale: float
    takes_given: bool

    def operands(self) -> Operands:
        return {"out": FLOATS_OUT, "table": PACKED_MATRIX}

    def __str__(self) -> str:
        return f"{self.width} {self.format.name}"


@dataclass(frozen=True)
class RmsNorm(KernelSpec):
    TEMPLATE = "rms_norm"
    width: int
    eps: float
    source: InputLayout
    sublayer: Partials
    outputs_only: bool
    gathers_outputs: bool
    normalizes: bool
    post_norm: bool
    post_norm_eps: float
    sublayer_scale: float
    scaled: bool
    writes_residual: bool
    writes_fp32: bool

    def operands(self) -> Operands:
        inputs = {"x": SOURCE, "sublayer": Operand("Partials<Sublayer>")}
        weights = dict.fromkeys(("weight", "post_norm_weight", "scale"), FLOATS_IN)
        return {**RESULT, "residual": FLOATS_OUT, **inputs, **weights}

    def __str__(self) -> str:
        return str(self.width)


@dataclass(frozen=True)
class CollapseStreams(hyper_connections.CollapseStreams):
    def operands(self) -> Operands:
        return {**RESULT, **super().operands()}


@dataclass(frozen=True)
class Quantize(KernelSpec):
    TEMPLATE = "quantize"
    width: int
    groups: int
    source: InputLayout
    outputs_only: bool

    def operands(self) -> Operands:
        return {"out": RESULT["out"], "x": SOURCE}

    def __str__(self) -> str:
        return str(self.width)


@dataclass(frozen=True)
class Swiglu(KernelSpec):
    TEMPLATE = "swiglu"
    width: int
    groups: int
    source: Partials
    gelu: bool
    clamp: SwigluClamp
    squared_relu: bool
    up: Partials
    outputs_only: bool
    writes_fp32: bool

    def operands(self) -> Operands:
        return {**RESULT, "x": SOURCE, "up": Operand("Partials<Up>")}

    @property
    def inputs(self) -> int:
        """How many columns of x give one column of the result."""
        return 1 if self.squared_relu else 2

    def __str__(self) -> str:
        return str(self.width)
