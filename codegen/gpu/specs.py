"""The description of each kernel in templates/gpu/ops/: its constants and its operands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gguf import GGMLQuantizationType

from luce.codegen.constants import InputLayout, Partials, Rotary, pascal_case
from luce.codegen.fusion.fused import LinearAttentionShape, OutputGate, QkvColumns
from luce.codegen.kernel_spec import FLOATS_IN, FLOATS_OUT, PACKED_MATRIX, Access, KernelSpec, Operand
from luce.codegen.lowering import hyper_connections
from luce.codegen.lowering.compressed_attention import CompressedAttentionKernel, KeyRule
from luce.codegen.lowering.moe import DispatchShape
from luce.conf.schema.context import KvType
from luce.models.ops.attention import Temperature
from luce.models.ops.elementwise import SwigluClamp
from luce.models.tensor import Tensor

Operands = Mapping[str, Operand]

# The layout of an optional input that a call does not have.
ABSENT = Partials(stride=0)
# The input of a GEMM, quantized once for each encoding that its matrices need (gpu/tiles/activations.h).
_ENCODINGS = ("q256", "q32", "fp16", "tiled")
# A kernel that feeds a GEMM quantizes its own result. It also writes floats when any other op reads that result.
_RESULT = {"out": Operand("Activations", Access.WRITE, _ENCODINGS), "out_fp32": FLOATS_OUT}
_SOURCE = Operand("Partials<Source>")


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
        inputs = {"x": _SOURCE, "sublayer": Operand("Partials<Sublayer>")}
        weights = dict.fromkeys(("weight", "post_norm_weight", "scale"), FLOATS_IN)
        return {**_RESULT, "residual": FLOATS_OUT, **inputs, **weights}

    def __str__(self) -> str:
        return str(self.width)


@dataclass(frozen=True)
class CollapseStreams(hyper_connections.CollapseStreams):
    def operands(self) -> Operands:
        return {**_RESULT, **super().operands()}


@dataclass(frozen=True)
class Quantize(KernelSpec):
    TEMPLATE = "quantize"
    width: int
    groups: int
    source: InputLayout
    outputs_only: bool

    def operands(self) -> Operands:
        return {"out": _RESULT["out"], "x": _SOURCE}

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
        return {**_RESULT, "x": _SOURCE, "up": Operand("Partials<Up>")}

    @property
    def inputs(self) -> int:
        """How many columns of x give one column of the result."""
        return 1 if self.squared_relu else 2

    def __str__(self) -> str:
        return str(self.width)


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
            "x": Operand("Activations", members=_ENCODINGS),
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


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    head_dim: int
    key: KvType
    value: KvType
    tile_tokens: int
    ring_pages: int
    fp16_accumulators: bool = False
    # In latent attention the keys are also the values, which have this many dimensions.
    latent_value_dim: int = 0


@dataclass(frozen=True)
class KvSplit:
    splits: int
    split_tokens: int
    tile_tokens: int
    # In a larger pass, the tokens times the splits stay within this.
    prefill_partials: int
    causal: bool
    exact_trees: bool
    run_tiles: int
    bidirectional_images: bool = False


_SPLIT_RESULTS = ("partial_out", "lse")
_QUERIES_AND_CACHE = {"queries": Operand("uint16_t*", Access.WRITE), "cache": Operand("KvCache<Heads>", Access.WRITE)}


@dataclass(frozen=True)
class AttentionKernel(KernelSpec):
    heads: Heads

    def __str__(self) -> str:
        return f"{self.heads.heads}/{self.heads.kv_heads} heads of {self.heads.head_dim}"


@dataclass(frozen=True)
class QkNormRope(AttentionKernel):
    TEMPLATE = "qk_norm_rope"
    source: Partials
    columns: QkvColumns
    rotary: Rotary
    eps: float
    value_norm: bool
    temperature: Temperature
    writes_kv: bool

    def operands(self) -> Operands:
        weights = dict.fromkeys(("q_norm", "k_norm", "frequency_factors"), FLOATS_IN)
        return {**_QUERIES_AND_CACHE, "x": _SOURCE, **weights}


@dataclass(frozen=True)
class Attention(AttentionKernel):
    TEMPLATE = "attention"
    kv_split: KvSplit
    log2_scale: float
    window: int
    sparse_block: int

    def operands(self) -> Operands:
        return {
            "out": Operand("SplitKv<KvSplit>", Access.WRITE, _SPLIT_RESULTS),
            "queries": Operand("const uint16_t*"),
            "cache": Operand("KvCache<Heads>"),
            "block_masks": Operand("const uint64_t*"),
        }


@dataclass(frozen=True)
class AttentionTransposed(Attention):
    TEMPLATE = "attention_transposed"


@dataclass(frozen=True)
class LatentAttention(Attention):
    TEMPLATE = "latent_attention"


@dataclass(frozen=True, kw_only=True)
class LatentRope(AttentionKernel):
    TEMPLATE = "latent_rope"
    q: InputLayout
    q_rope: InputLayout
    latent: InputLayout
    k_rope: InputLayout
    rotary: Rotary
    norm_eps: float

    def operands(self) -> Operands:
        inputs = {name: Operand(f"Partials<{pascal_case(name)}>") for name in ("q", "q_rope", "latent", "k_rope")}
        return {**_QUERIES_AND_CACHE, **inputs, "norm": FLOATS_IN}


@dataclass(frozen=True)
class AttentionMerge(AttentionKernel):
    TEMPLATE = "attention_merge"
    kv_split: KvSplit
    source: Partials
    gate: OutputGate
    writes_fp32: bool
    outputs_only: bool = False
    has_sinks: bool = False

    def operands(self) -> Operands:
        sinks = {"sinks": FLOATS_IN} if self.has_sinks else {}
        return {**_RESULT, "splits": Operand("SplitKv<KvSplit>", members=_SPLIT_RESULTS), "x": _SOURCE, **sinks}


@dataclass(frozen=True)
class CompressedAttention(CompressedAttentionKernel):
    heads: Heads
    kv_split: KvSplit
    log2_scale: float

    def operands(self) -> Operands:
        return {"out": Operand("SplitKv<KvSplit>", Access.WRITE, _SPLIT_RESULTS), **super().operands()}


@dataclass(frozen=True, kw_only=True)
class CompressedAttentionMerge(AttentionMerge):
    TEMPLATE = "compressed_attention_merge"
    keys: KeyRule
    rotary: Rotary


@dataclass(frozen=True)
class KvCommit(AttentionKernel):
    TEMPLATE = "kv_commit"

    def operands(self) -> Operands:
        return {"cache": Operand("KvCache<Heads>", Access.UPDATE)}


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
            "x": _SOURCE,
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
        return {**_RESULT, "heads": FLOATS_IN, "x": _SOURCE, "norm": FLOATS_IN}


@dataclass(frozen=True)
class SamplerKernel(KernelSpec):
    vocab_size: int

    def operands(self) -> Operands:
        return {"logits": Operand("Logits", Access.UPDATE, ("raw", "processed", "segment_max"))}

    def __str__(self) -> str:
        return f"{self.vocab_size} tokens"


@dataclass(frozen=True)
class LogitsProcessor(SamplerKernel):
    TEMPLATE = "logits_processor"


@dataclass(frozen=True)
class Sample(SamplerKernel):
    TEMPLATE = "sample"
