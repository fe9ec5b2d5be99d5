"""A vision encoder's two GPU kernels, the fp16 GEMM and FlashAttention: their specs, thread blocks and calls.

Each has a form for every matrix layer, and one with Hopper's wgmma.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from math import e, log2

from luce.codegen.encoder.lowering import attention_operands
from luce.codegen.encoder.ops import HEAD_ALIGNMENT, CachedAttention, Combine, EpilogueGemm
from luce.codegen.gpu.functions import ANY_TOKENS, Function
from luce.codegen.gpu.layout import mma_tokens, packed_bytes
from luce.codegen.kernel_spec import FLOATS_IN, PACKED_MATRIX, Access, KernelSpec, Operand
from luce.codegen.lowering.backend import gemm_name
from luce.codegen.lowering.context import StageContext
from luce.codegen.lowering.portable import CTYPES
from luce.codegen.plan import PAGE_TOKENS, Call, round_up
from luce.conf.schema import Config
from luce.conf.schema.hardware import Matrix
from luce.models.graph import FP16_BYTES, Dtype, Value
from luce.models.ops.elementwise import Nonlinearity

FP16_IN = Operand("const uint16_t*")
# Padding a row of shared memory by this much avoids bank conflicts.
ROW_PADDING = 16
# The thread block of templates/gpu/ops/encoder_gemm.h.
BLOCK_N, BLOCK_M, BLOCK_K, GEMM_WARPS = 128, 128, 32, 8
# A wgmma's rows, and a K tile that fills the rows of its 128-byte swizzle.
WARPGROUP_N, WARPGROUP_K = 64, 64
SETTINGS = "kernels.gpu.encoder"


@dataclass(frozen=True)
class EncoderKernel(KernelSpec, ABC):
    element: Dtype
    uses_wgmma: bool

    @property
    def template(self) -> str:
        return f"{self.TEMPLATE}_warpgroup" if self.uses_wgmma else self.TEMPLATE

    @property
    def out(self) -> Operand:
        return Operand(f"{CTYPES[self.element]}*", Access.WRITE)

    def constants(self) -> Mapping[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("element", "uses_wgmma")}

    @abstractmethod
    def function(self, name: str, config: Config) -> Function: ...


@dataclass(frozen=True)
class EncoderGemm(EncoderKernel):
    TEMPLATE = "encoder_gemm"
    inputs: int
    outputs: int
    has_bias: bool
    has_activation: bool
    activation: Nonlinearity
    combine: Combine

    def operands(self) -> Mapping[str, Operand]:
        return {"out": self.out, "x": FP16_IN, "matrix": PACKED_MATRIX, "bias": FLOATS_IN, "other": FLOATS_IN}

    def function(self, name: str, config: Config) -> Function:
        tuning = config.kernels.gpu.encoder
        if self.uses_wgmma:
            block_n, block_m, block_k = tuning.block_n, tuning.block_m, WARPGROUP_K
            warps, accumulators, padding = 4 * block_n // WARPGROUP_N, block_m // 2, 0
            resident_blocks = 2 if block_n * block_m <= BLOCK_N * BLOCK_M else 1
        else:
            block_n, block_m, block_k = BLOCK_N, BLOCK_M, BLOCK_K
            warps, accumulators, padding = GEMM_WARPS, BLOCK_N * BLOCK_M // (32 * GEMM_WARPS), ROW_PADDING
            resident_blocks = _resident_blocks(config)
        stage_bytes = FP16_BYTES * block_k * (block_n + block_m) + padding * block_m
        stages = _stages(stage_bytes, resident_blocks, config)
        return Function(
            name,
            ANY_TOKENS,
            warps,
            stages * stage_bytes,
            {"block_n": block_n, "block_m": block_m, "block_k": block_k, "stages": stages},
            live_registers=accumulators,
            settings=SETTINGS,
            resident_blocks=resident_blocks,
        )

    def __str__(self) -> str:
        return f"{self.outputs} x {self.inputs} fp16"


@dataclass(frozen=True)
class EncoderAttention(EncoderKernel):
    TEMPLATE = "encoder_attention"
    heads: int
    head_dim: int
    log2_scale: float

    def operands(self) -> Mapping[str, Operand]:
        return {"out": self.out, "queries": FP16_IN, "kv": FP16_IN, "grid": Operand("const int32_t*")}

    def function(self, name: str, config: Config) -> Function:
        if self.uses_wgmma:
            row_bytes = FP16_BYTES * round_up(self.head_dim, HEAD_ALIGNMENT)
        else:
            row_bytes = FP16_BYTES * round_up(self.head_dim, 2 * mma_tokens(config.hardware.matrix)) + ROW_PADDING
        warps, stage_bytes = config.kernels.gpu.encoder.query_warps, 2 * PAGE_TOKENS * row_bytes
        resident_blocks = _resident_blocks(config) if warps <= 8 and self.head_dim <= 80 else 1
        query_bytes = 16 * warps * row_bytes if self.uses_wgmma else 0
        stages = _stages(stage_bytes, resident_blocks, config, other_bytes=query_bytes)
        return Function(
            name,
            ANY_TOKENS,
            warps,
            stages * stage_bytes + query_bytes,
            {"stages": stages},
            settings=SETTINGS,
            resident_blocks=resident_blocks,
        )

    def __str__(self) -> str:
        return f"{self.heads} heads of {self.head_dim}"


def native_calls(op: Value, context: StageContext) -> list[Call]:
    plan, config = context.plan, context.config
    uses_wgmma = config.hardware.has_warpgroup_mma and config.kernels.gpu.encoder.warpgroup_mma
    if isinstance(op, CachedAttention):
        attention = EncoderAttention(op.dtype, uses_wgmma, op.source.heads, op.source.head_dim, log2(e) * op.scale)
        return [plan.call(attention, "attention", **attention_operands(op, context))]
    if not isinstance(op, EpilogueGemm):
        return []  # A view already lies in a buffer.
    gemm = EncoderGemm(
        op.dtype,
        uses_wgmma,
        op.weight.inputs,
        op.weight.outputs,
        has_bias=op.bias is not None,
        has_activation=op.activation is not None,
        activation=op.activation or Nonlinearity.GELU,
        combine=op.combine,
    )
    name = gemm_name([op.weight])
    call = plan.call(
        gemm,
        name,
        out=context.output(op, name),
        x=context.buffer(op.x),
        matrix=plan.matrix(op.weight, packed_bytes(op.weight)),
        bias=plan.floats(op.bias),
        other=context.optional_buffer(op.other),
    )
    return [call]


def _resident_blocks(config: Config) -> int:
    """With two blocks on an SM, one's MMAs overlap the other's softmax or epilogue. Larger fragments would spill."""
    return 2 if config.hardware.matrix is Matrix.mma else 1


def _stages(stage_bytes: int, resident_blocks: int, config: Config, *, other_bytes: int = 0) -> int:
    """Without cp.async a copy blocks its thread, so more than double buffering gains nothing."""
    fitting = (1024 * config.hardware.shared_kib // resident_blocks - other_bytes) // stage_bytes
    return max(2, min(fitting, config.kernels.gpu.encoder.stages)) if config.hardware.async_copy else 2
