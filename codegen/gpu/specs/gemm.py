"""The specs of the GEMMs: dense, grouped and W8A8."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gguf import GGMLQuantizationType

from luce.codegen.constants import Partials
from luce.codegen.gpu.specs.operands import ENCODINGS, Operands
from luce.codegen.kernel_spec import FLOATS_OUT, PACKED_MATRIX, Access, KernelSpec, Operand
from luce.codegen.lowering.moe import DispatchShape
from luce.models.tensor import Tensor


@dataclass(frozen=True)
class Matrix:
    format: GGMLQuantizationType
    outputs: int
    # The rows that the packed matrix has, if the GEMM reads only the first `outputs` of them.
    stored_outputs: int | None = field(default=None, repr=False)


def matrices_of(tensors: Sequence[Tensor], max_outputs: int | None = None) -> tuple[Matrix, ...]:
    return tuple(
        Matrix(tensor.type, max_outputs, tensor.outputs)
        if max_outputs and max_outputs < tensor.outputs
        else Matrix(tensor.type, tensor.outputs)
        for tensor in tensors
    )


@dataclass(frozen=True)
class Gemm(KernelSpec):
    TEMPLATE = "gemm"
    matrices: tuple[Matrix, ...]
    inputs: int
    result: Partials
    outputs_only: bool = False
    softcap: float = 0.0
    has_bias: bool = False
    # In a long prefill, so many of the first matrices are left to a GemmW8A8.
    w8a8_matrices: int = 0
    # Above 1, `matrices` describes one of this many, each of which multiplies its own group of the input.
    batch: int = 1
    # Whether any matrix has a scale of its own.
    has_weight_scales: bool = False
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.softcap and self.result.split_k > 1:
            raise ValueError("a softcap is not linear, so it cannot be applied to the partial sums of split-K")

    def operands(self) -> Operands:
        count = len(self.matrices)
        return {
            "out": Operand("Partials<Result>", Access.WRITE),
            "x": Operand("Activations", members=ENCODINGS),
            "matrices": Operand("const uint8_t*", length=count),
            **({"biases": Operand("const float*", length=count)} if self.has_bias else {}),
            **({"weight_scales": Operand("const float*", length=count)} if self.has_weight_scales else {}),
        }

    def __str__(self) -> str:
        return f"{self.inputs} -> " + " + ".join(f"{each.outputs} {each.format.name}" for each in self.matrices)


@dataclass(frozen=True, kw_only=True)
class GroupedGemm(Gemm):
    """`matrices` describes one expert's. With `indirect`, an operand is a table of the experts' addresses."""

    TEMPLATE = "grouped_gemm"
    dispatch: DispatchShape
    per_expert_inputs: bool
    indirect: bool

    def operands(self) -> Operands:
        return {**super().operands(), "out": FLOATS_OUT, "dispatch": Operand("const DispatchTable<Dispatch>*")}

    def __str__(self) -> str:
        return f"{self.dispatch.top_k} of {self.dispatch.experts} experts, {super().__str__()}"


@dataclass(frozen=True)
class W8A8Kernel(KernelSpec):
    """`rows` and `k_tiles` are the size of the requantized weights, with their padding."""

    min_tokens: int
    rows: int
    k_tiles: int


@dataclass(frozen=True)
class Requantize(W8A8Kernel):
    TEMPLATE = "requantize"
    format: GGMLQuantizationType
    outputs: int
    first_row: int

    def operands(self) -> Operands:
        return {"out": Operand("TiledWeights<ROWS>", Access.WRITE), "matrix": PACKED_MATRIX}

    def __str__(self) -> str:
        return f"{self.outputs} {self.format.name}"


@dataclass(frozen=True)
class GemmW8A8(W8A8Kernel):
    TEMPLATE = "gemm_w8a8"
    outputs: int
    stride: int

    def operands(self) -> Operands:
        return {"out": FLOATS_OUT, "x": Operand("TiledActivations"), "weights": Operand("TiledWeights<ROWS>")}

    def __str__(self) -> str:
        return f"{self.k_tiles} K tiles -> {self.outputs}"


@dataclass(frozen=True)
class GemmW8A8Warpgroup(GemmW8A8):
    TEMPLATE = "gemm_w8a8_warpgroup"
