"""Plans the W8A8 form that a GEMM takes in a long prefill (templates/gpu/tiles/w8a8.h)."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, takewhile

from luce.codegen.fusion.fused import Gemm
from luce.codegen.gpu import specs
from luce.codegen.gpu.functions import ANY_TOKENS, Function
from luce.codegen.gpu.layout import SEGMENT, SWIZZLE_BYTES, TILE_N
from luce.codegen.gpu.warpgroup_gemm import is_superblock
from luce.codegen.lowering.context import StageContext
from luce.codegen.plan import Buffer, Call, Plan, ceil_div, round_up
from luce.conf.schema import Config
from luce.conf.schema.hardware import Matrix
from luce.models.tensor import Tensor

# The K of one pipeline stage.
SLICE_K = 128
# A warp's tile with mma.sync, and the tokens of a warpgroup with wgmma.
WARP_M, WARP_N, WARPGROUP_M = 64, 32, 64
REQUANTIZE_WARPS = 4


def min_tokens(config: Config) -> int:
    """Returns the smallest pass that takes the W8A8 form. Smaller passes split K, which this form does not."""
    return max(config.kernels.gpu.w8a8.min_tokens, config.kernels.gpu.small_m.split_k_tokens + 1)


def count_w8a8_matrices(op: Gemm, context: StageContext) -> int:
    """Returns how many of the GEMM's matrices, from the first on, take the W8A8 form."""
    config = context.config
    is_available = config.hardware.matrix is Matrix.mma and config.kernels.gpu.w8a8.enabled
    is_special = op.softcap or any(op.biases) or op.max_outputs or op.batch > 1 or op.scale != 1
    if not is_available or is_special or op in context.on_outputs or context.max_tokens(op) < min_tokens(config):
        return 0

    def has_superblock_tiles(matrix: Tensor) -> bool:
        return is_superblock(matrix.type) and matrix.outputs % TILE_N == 0 and not matrix.scale

    return len(list(takewhile(has_superblock_tiles, op.matrices)))


def w8a8_calls(
    plan: Plan, name: str, gemm: specs.Gemm, config: Config, *, out: Buffer, x: Buffer | None, packed: Sequence[Buffer]
) -> list[Call]:
    """Returns the calls that requantize the weights and multiply. In a small pass none of them has any work."""
    tuning, threshold = config.kernels.gpu.w8a8, min_tokens(config)
    matrices = gemm.matrices[: gemm.w8a8_matrices]
    *first_rows, outputs = accumulate((matrix.outputs for matrix in matrices), initial=0)
    rows, k_tiles = round_up(outputs, tuning.block_n), ceil_div(gemm.inputs, SEGMENT)
    weights = plan.transient("int8 weights", rows * k_tiles * (SEGMENT + 4))

    calls = []
    for matrix, first_row, source in zip(matrices, first_rows, packed, strict=False):
        requantize = specs.Requantize(threshold, rows, k_tiles, matrix.format, matrix.outputs, first_row)
        call = plan.call(requantize, f"{name}_requantize", out=weights, matrix=source)
        calls.append(replace(call, weights_read=0))  # For one token, the GEMM's own call reads them.
    kernel = specs.GemmW8A8Warpgroup if config.hardware.has_warpgroup_mma else specs.GemmW8A8
    multiply = kernel(threshold, rows, k_tiles, outputs, gemm.result.stride)
    return [*calls, plan.call(multiply, f"{name}_w8a8", out=out, x=x, weights=weights)]


def w8a8_function(name: str, spec: specs.W8A8Kernel, config: Config) -> Function:
    function = Function(name, ANY_TOKENS, REQUANTIZE_WARPS, min_tokens=spec.min_tokens)
    if isinstance(spec, specs.Requantize):
        # A thread holds 128 weights, which leaves room for three such blocks on an SM.
        return replace(function, resident_blocks=3)

    tuning = config.kernels.gpu.w8a8
    block_m, block_n = tuning.block_m, tuning.block_n
    stage_bytes = (block_m + block_n) * (SLICE_K + 4)
    constants = {"block_m": block_m, "block_n": block_n}
    if isinstance(spec, specs.GemmW8A8Warpgroup):
        warps = 4 * (block_m // WARPGROUP_M + 1)
        stage_bytes = round_up(stage_bytes, SWIZZLE_BYTES)
        mbarrier_bytes = SWIZZLE_BYTES
        constants["blocks"] = config.hardware.compute_units
        # The kernel moves registers between its warpgroups, and a third consumer leaves each too few for a wider tile.
        live_registers = block_n if block_m > 2 * WARPGROUP_M and block_n > 128 else 0
    else:
        mbarrier_bytes = 0
        warps = block_m // WARP_M * (block_n // WARP_N)
        live_registers = 2 * WARP_M * WARP_N // 32
    stages = max(2, min(tuning.stages, (1024 * config.hardware.shared_kib - mbarrier_bytes) // stage_bytes))
    return replace(
        function,
        warps=warps,
        shared_bytes=stages * stage_bytes + mbarrier_bytes,
        constants=constants | {"stages": stages},
        live_registers=live_registers,
        settings="kernels.gpu.w8a8",
    )
