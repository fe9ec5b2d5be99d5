"""The description of each kernel in templates/cpu/kernels/: its constants and its operands."""

from collections.abc import Mapping
from dataclasses import dataclass

from gguf import GGMLQuantizationType

from luce.codegen.constants import InputLayout, Rotary
from luce.codegen.fusion.fused import LinearAttentionShape, OutputGate, QkvColumns
from luce.codegen.kernel_spec import FLOATS_IN, FLOATS_OUT, PACKED_MATRIX, Access, KernelSpec, Operand
from luce.codegen.lowering.compressed_attention import CompressedAttentionKernel
from luce.codegen.lowering.latent_attention import LatentInputs
from luce.codegen.lowering.moe import DispatchShape
from luce.conf.schema.context import KvType
from luce.models.ops.attention import Temperature
from luce.models.ops.elementwise import SwigluClamp

Operands = Mapping[str, Operand]

_FLOATS_UPDATED = Operand("float*", Access.UPDATE)
_CACHE = Operand("uint8_t*", Access.UPDATE)


@dataclass(frozen=True)
class Embed(KernelSpec):
    TEMPLATE = "embed"
    format: GGMLQuantizationType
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
    gathers_outputs: bool
    source: InputLayout
    post_norm_eps: float
    sublayer_scale: float

    def operands(self) -> Operands:
        inputs = dict.fromkeys(("x", "sublayer", "weight", "post_norm_weight", "scale"), FLOATS_IN)
        return {"out": FLOATS_OUT, "residual": FLOATS_OUT, **inputs}

    def __str__(self) -> str:
        return str(self.width)


@dataclass(frozen=True)
class Swiglu(KernelSpec):
    TEMPLATE = "swiglu"
    width: int
    groups: int
    stride: int
    gelu: bool
    clamp: SwigluClamp
    squared_relu: bool
    up_stride: int

    def operands(self) -> Operands:
        return {"out": FLOATS_OUT, "x": FLOATS_IN, "up": FLOATS_IN}

    def __str__(self) -> str:
        return str(self.width)


@dataclass(frozen=True)
class Matrix:
    """One of a GEMM's matrices, and where it starts among the outputs and the tiles of them all."""

    format: GGMLQuantizationType
    outputs: int
    first_column: int
    first_tile: int
    end_tile: int
    # Matrices of one format share their quantized activations. The first of them fills that buffer.
    panels: int
    fills_panels: bool


@dataclass(frozen=True)
class Gemm(KernelSpec):
    TEMPLATE = "gemm"
    inputs: int
    outputs: int
    tiles: int
    matrices: tuple[Matrix, ...]
    softcap: float = 0.0
    scale: float = 1.0

    def operands(self) -> Operands:
        count = len(self.matrices)
        return {
            "out": FLOATS_OUT,
            "x": FLOATS_IN,
            "panels": Operand("void*", Access.UPDATE, length=sum(each.fills_panels for each in self.matrices)),
            "matrices": Operand("const uint8_t*", length=count),
            "biases": Operand("const float*", length=count),
            "weight_scales": Operand("const float*", length=count),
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
        return {**super().operands(), "dispatch": Operand("const DispatchTable<Dispatch>*")}

    def __str__(self) -> str:
        return f"{self.dispatch.top_k} of {self.dispatch.experts} experts, {super().__str__()}"


@dataclass(frozen=True, kw_only=True)
class BatchedGemm(Gemm):
    """`matrices` describes one group's."""

    TEMPLATE = "batched_gemm"
    batch: int
    source: InputLayout


@dataclass(frozen=True)
class KvShape:
    kv_heads: int
    dim: int
    key: KvType
    value: KvType
    ring_pages: int
    # In latent attention the keys are also the values, which have this many dimensions.
    latent_value_dim: int = 0


@dataclass(frozen=True)
class AttentionKernel(KernelSpec):
    heads: int
    kv: KvShape


@dataclass(frozen=True)
class Attention(AttentionKernel):
    TEMPLATE = "attention"
    stride: int
    columns: QkvColumns
    rotary: Rotary
    gate: OutputGate
    eps: float
    value_norm: bool
    scale: float
    window: int
    causal: bool
    sparse_block: int
    temperature: Temperature
    writes_kv: bool
    bidirectional_images: bool

    def operands(self) -> Operands:
        inputs = dict.fromkeys(("x", "q_norm", "k_norm", "frequency_factors", "sinks"), FLOATS_IN)
        return {"out": FLOATS_OUT, "cache": _CACHE, **inputs, "block_masks": Operand("const uint64_t*")}

    def __str__(self) -> str:
        return f"{self.heads}/{self.kv.kv_heads} heads of {self.kv.dim}"


@dataclass(frozen=True, kw_only=True)
class LatentAttention(LatentInputs, AttentionKernel):
    TEMPLATE = "latent_attention"
    scale: float
    window: int
    causal: bool
    sparse_block: int = 0
    bidirectional_images: bool = False

    def operands(self) -> Operands:
        inputs = dict.fromkeys(("q", "q_rope", "latent", "k_rope", "norm", "sinks"), FLOATS_IN)
        return {"out": FLOATS_OUT, "cache": _CACHE, **inputs}

    def __str__(self) -> str:
        return f"{self.heads} heads over rows of {self.kv.dim}"


@dataclass(frozen=True)
class CompressedAttention(CompressedAttentionKernel):
    def operands(self) -> Operands:
        return {"out": FLOATS_OUT, **super().operands(), "sinks": FLOATS_IN}


@dataclass(frozen=True)
class KvCommit(KernelSpec):
    TEMPLATE = "kv_commit"
    kv: KvShape

    def operands(self) -> Operands:
        return {"cache": _CACHE}

    def __str__(self) -> str:
        return f"{self.kv.kv_heads} KV heads of {self.kv.dim}"


@dataclass(frozen=True)
class DeltaNet(KernelSpec):
    TEMPLATE = "delta_net"
    shape: LinearAttentionShape
    stride: int
    conv: GGMLQuantizationType
    eps: float

    def operands(self) -> Operands:
        return {
            "out": FLOATS_OUT,
            "x": FLOATS_IN,
            "conv": PACKED_MATRIX,
            **dict.fromkeys(("conv_bias", "decay", "dt_bias", "skip", "norm"), FLOATS_IN),
            **dict.fromkeys(("conv_states", "states", "tree_log", "convolved"), _FLOATS_UPDATED),
        }

    def __str__(self) -> str:
        return str(self.shape)
