"""The specs of the attention kernels, from RoPE to the merge of the KV splits, and of the KV commit."""

from dataclasses import dataclass

from luce.codegen.constants import Partials, Rotary, pascal_case
from luce.codegen.fusion.fused import OutputGate, QkvColumns
from luce.codegen.gpu.specs.operands import RESULT, SOURCE, Operands
from luce.codegen.kernel_spec import FLOATS_IN, Access, KernelSpec, Operand
from luce.codegen.lowering.compressed_attention import CompressedAttentionKernel, KeyRule
from luce.codegen.lowering.latent_attention import LatentInputs
from luce.conf.schema.context import KvType
from luce.models.ops.attention import Temperature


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
        return {**_QUERIES_AND_CACHE, "x": SOURCE, **weights}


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
class LatentRope(LatentInputs, AttentionKernel):
    TEMPLATE = "latent_rope"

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
        return {**RESULT, "splits": Operand("SplitKv<KvSplit>", members=_SPLIT_RESULTS), "x": SOURCE, **sinks}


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
