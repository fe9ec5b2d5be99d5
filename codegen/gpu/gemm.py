"""The GPU functions of a GEMM: one for each small M, and fixed tilings for larger ones. M is the number of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from gguf import GGMLQuantizationType

from luce.codegen.formats import Encoding, encoding_for
from luce.codegen.gpu import specs, w8a8, warpgroup_gemm
from luce.codegen.gpu.functions import ANY_TOKENS, Function
from luce.codegen.gpu.layout import (
    SEGMENT,
    SWIZZLE_BYTES,
    activation_bytes,
    codebook_bytes,
    k_tiles_per_segment,
    mma_tokens,
    tile_bytes,
)
from luce.codegen.gpu.partition import (
    SCHEDULERS,
    TYPICAL_M,
    BlockTiles,
    blocks_of,
    partition,
    pipeline_bytes,
    stage_bytes,
    warp_tiles_for,
)
from luce.codegen.plan import ceil_div, round_up
from luce.conf.schema import Config
from luce.conf.schema.gpu_kernels import LargeMGemm

# Each of these token counts gets a small-M function of its own.
SMALL_M = (8, 16, 24, 32, 48, 64)
# The time that a mid-M block spends on its activations and barriers, in units of one weight tile's time.
OVERHEAD_TILES = 2
# With fewer copies of a codebook than these, bank conflicts are about as frequent as with one copy.
CODEBOOK_COPIES = (32, 16)
# The M for which the mid-M function of a warpgroup GEMM is tiled: eight requests that each verify a draft tree.
TYPICAL_MID_M = 128
# Matrices with so few outputs in all, such as DeltaNet's gates, fill the GPU only with blocks of few tokens.
NARROW_OUTPUTS = 256
NARROW_TILING = LargeMGemm(n_warps=4, m_warps=1, warp_tiles=1, warp_m=16, stages=4)


@dataclass(frozen=True)
class PlacedMatrix:
    """One matrix of a fused GEMM, with its operand's index, its first output column, and its range of thread blocks."""

    operand: int
    outputs: int
    first_column: int
    first_block: int
    end_block: int


@dataclass(frozen=True)
class Mainloop:
    """One instantiation of the mainloop. It serves all matrices of one weight type, whose blocks are consecutive."""

    format: GGMLQuantizationType
    block_tiles: int
    warp_tiles: int
    stages: int
    codebook_copies: int
    matrices: tuple[PlacedMatrix, ...]
    uses_wgmma: bool = False


@dataclass(frozen=True)
class GemmFunction(Function):
    mainloops: tuple[Mainloop, ...] = ()
    # Whether another op is fused to it as an epilogue, and so needs to know what each block writes.
    has_epilogue: bool = False


@dataclass(frozen=True)
class Tiling:
    """The shape of a function's thread blocks."""

    # For each weight type, the weight tiles of a block and of a warp.
    block_tiles: BlockTiles
    warp_tiles: BlockTiles
    m_warps: int
    warp_m: int
    max_stages: int
    pipeline_bytes: int
    barrier_accumulators: int
    is_small_m: bool
    # Whether the super-block types take the warpgroup mainloop.
    uses_wgmma: bool = False
    # The matrices before this one are left to the W8A8 GEMM.
    first_matrix: int = 0
    # With a fused prologue: the shared memory of its producer, and the segments of activations that stay resident.
    producer_bytes: int = 0
    resident_segments: int = 0

    @property
    def block_m(self) -> int:
        return self.m_warps * self.warp_m

    @property
    def staged_tokens(self) -> int:
        return 0 if self.resident_segments else self.block_m

    @property
    def resident_bytes(self) -> int:
        encodings = map(encoding_for, self.block_tiles)
        return self.producer_bytes + max(
            activation_bytes(each, SEGMENT * self.resident_segments, 1) for each in encodings
        )


def gemm_functions(name: str, spec: specs.Gemm, config: Config) -> list[GemmFunction]:
    """Returns the functions in ascending order of M, up to the first that covers the largest batch."""
    max_m = config.batch.outputs if spec.outputs_only else config.batch.tokens
    functions = []
    for suffix, m, tiling in _tilings(spec, config):
        functions.append(_function(f"{name}_{suffix}", m, spec, tiling, config))
        if m >= max_m:
            break
    return functions


def max_small_m(config: Config) -> int:
    """Returns the most tokens for which every dense GEMM runs its small-M mainloop."""
    warpgroup = config.kernels.gpu.warpgroup
    has_wgmma = config.hardware.has_warpgroup_mma and warpgroup.enabled
    return max(m for m in SMALL_M if not has_wgmma or m < warpgroup.min_tokens)


def function_beside_experts(spec: specs.Gemm, config: Config) -> GemmFunction:
    """Returns a dense GEMM with the small thread blocks of a grouped one, so that as many of those share an SM."""
    tiling = _fixed_tiling(spec, _small_m_experts(config.kernels.gpu.experts.stages, config), config)
    return _function("part", ANY_TOKENS, spec, tiling, config)


def resident_function(spec: specs.Gemm, producer_bytes: int, config: Config, *, beside_experts: bool) -> GemmFunction:
    """Returns the function for one token, whose activations a fused prologue leaves in shared memory."""
    if beside_experts or isinstance(spec, specs.GroupedGemm) or spec.batch > 1:
        tiling = _fixed_tiling(spec, _small_m_experts(config.kernels.gpu.experts.decode_stages, config), config)
    else:
        tiling = _small_m_tiling(spec, mma_tokens(config.hardware.matrix), config)
    segments, split_k = ceil_div(spec.inputs, SEGMENT), spec.result.split_k
    # A split of an fp16 matrix may begin or end in the middle of a segment.
    has_fp16 = any(encoding_for(matrix.format) is Encoding.FLOAT for matrix in spec.matrices)
    resident_segments = ceil_div(segments, split_k) + (has_fp16 and segments % split_k > 0)
    tiling = replace(tiling, producer_bytes=round_up(producer_bytes, 16), resident_segments=resident_segments)
    function = _function("resident", 1, spec, tiling, config)
    return replace(function, constants={**function.constants, "large_m": False, "one_token": True})


def _tilings(spec: specs.Gemm, config: Config) -> Iterator[tuple[str, int, Tiling]]:
    """Yields each function's suffix, its max M and its tiling."""
    tuning = config.kernels.gpu
    if spec.batch > 1:  # As with experts, the matrices together give enough blocks to fill the GPU.
        yield "small_m", SMALL_M[-1], _fixed_tiling(spec, _small_m_experts(tuning.experts.stages, config), config)
        yield "large_m", ANY_TOKENS, _fixed_tiling(spec, tuning.large_m, config)
        return
    has_wgmma = warpgroup_gemm.is_warpgroup_gemm(spec.matrices, config)
    for m in SMALL_M:
        if has_wgmma and m >= tuning.warpgroup.min_tokens:
            yield f"m{m}", m, _warpgroup_tiling(spec, m, config)
        elif m % mma_tokens(config.hardware.matrix) == 0:
            yield f"m{m}", m, _small_m_tiling(spec, m, config)

    mid_m = tuning.mid_m.m_warps * tuning.mid_m.warp_m if tuning.mid_m.enabled else 0
    if has_wgmma:
        mid_m = tuning.small_m.split_k_tokens
    if mid_m > SMALL_M[-1]:
        tiling = _warpgroup_tiling(spec, TYPICAL_MID_M, config) if has_wgmma else _mid_m_tiling(spec, mid_m, config)
        yield "mid_m", mid_m, tiling

    large = _fixed_tiling(spec, tuning.large_m, config)
    max_large_m = w8a8.min_tokens(config) - 1 if spec.w8a8_matrices else ANY_TOKENS
    if max_large_m > max(mid_m, SMALL_M[-1]):
        yield "large_m", max_large_m, large
    is_narrow = sum(matrix.outputs for matrix in spec.matrices[spec.w8a8_matrices :]) <= NARROW_OUTPUTS
    beside = _fixed_tiling(spec, NARROW_TILING, config) if is_narrow else large
    yield "beside_w8a8", ANY_TOKENS, replace(beside, first_matrix=spec.w8a8_matrices)


def grouped_gemm_functions(name: str, spec: specs.GroupedGemm, config: Config) -> list[GemmFunction]:
    """Returns two functions for the dispatch table's small M tiles, and one for its large ones.

    All have fixed tilings, because the experts together give enough blocks to fill the GPU.
    """
    tuning, dispatch = config.kernels.gpu.experts, spec.dispatch

    def variant(suffix: str, max_tokens: int, shape: LargeMGemm, *, large_m: bool) -> GemmFunction:
        function = _function(f"{name}_{suffix}", max_tokens, spec, _fixed_tiling(spec, shape, config), config)
        constants = {**function.constants, "large_m": large_m, "one_token": max_tokens == 1}
        return replace(function, constants=constants, settings="kernels.gpu.experts or .large_m")

    small_max_tokens = max(SMALL_M[-1], tuning.small_m_tokens * dispatch.experts // dispatch.top_k)
    return [
        variant("decode", 1, _small_m_experts(tuning.decode_stages, config), large_m=False),
        variant("small_m", small_max_tokens, _small_m_experts(tuning.stages, config), large_m=False),
        variant("large_m", ANY_TOKENS, large_m_grouped_tiling(config), large_m=True),
    ]


def _small_m_experts(stages: int, config: Config) -> LargeMGemm:
    return LargeMGemm(
        n_warps=config.kernels.gpu.experts.tiles,
        m_warps=1,
        warp_tiles=1,
        warp_m=mma_tokens(config.hardware.matrix),
        stages=stages,
        barrier_accumulators=config.kernels.gpu.small_m.barrier_accumulators,
    )


def large_m_grouped_tiling(config: Config) -> LargeMGemm:
    """Returns the dense large-M tiling, reduced along M to the limits of `kernels.gpu.experts`."""
    dense, limits = config.kernels.gpu.large_m, config.kernels.gpu.experts
    block_m = min(dense.m_warps * dense.warp_m, limits.large_block_m)
    warp_m = min(dense.warp_m, limits.warp_m)
    return replace(dense, m_warps=max(1, block_m // warp_m), warp_m=warp_m)


def _warpgroup_tiling(spec: specs.Gemm, m: int, config: Config) -> Tiling:
    block_m = min(m, SMALL_M[-1])
    block_tiles = warpgroup_gemm.choose_block_tiles(spec, ceil_div(m, block_m), config)
    return Tiling(
        block_tiles=block_tiles,
        warp_tiles=dict.fromkeys(block_tiles, 1),
        m_warps=1,
        warp_m=block_m,
        max_stages=ANY_TOKENS,
        pipeline_bytes=1024 * min(config.kernels.gpu.warpgroup.shared_kib, config.hardware.shared_kib),
        barrier_accumulators=config.kernels.gpu.small_m.barrier_accumulators,
        is_small_m=False,
        uses_wgmma=True,
    )


def _small_m_tiling(spec: specs.Gemm, m: int, config: Config) -> Tiling:
    block_tiles = partition(spec.matrices, spec.inputs, [spec.result.split_k], m, config).block_tiles
    barrier_accumulators = config.kernels.gpu.small_m.barrier_accumulators
    if m > TYPICAL_M and max(block_tiles.values(), default=0) > 3 * SCHEDULERS:
        # A fourth warp on a scheduler leaves each thread only 128 registers. A thread has m / 2 accumulators a tile.
        barrier_accumulators = min(barrier_accumulators, m // 2)
    return Tiling(
        block_tiles=block_tiles,
        warp_tiles={kind: warp_tiles_for(tiles, config) for kind, tiles in block_tiles.items()},
        m_warps=1,
        warp_m=m,
        max_stages=ANY_TOKENS,  # only shared memory limits the stages
        pipeline_bytes=pipeline_bytes(config),
        barrier_accumulators=barrier_accumulators,
        is_small_m=True,
    )


def _mid_m_tiling(spec: specs.Gemm, m: int, config: Config) -> Tiling:
    """Chooses the number of warps along N that loses the least to wave quantization."""
    tuning = config.kernels.gpu.mid_m
    split_k = spec.result.split_k if m <= spec.result.split_k_tokens else 1

    def cost(tiling: Tiling) -> int:
        blocks = split_k * sum(blocks_of(matrix, tiling.block_tiles) for matrix in spec.matrices)
        waves = ceil_div(blocks, config.hardware.compute_units)
        return waves * (max(tiling.block_tiles.values()) + OVERHEAD_TILES)

    shapes = (replace(tuning, n_warps=n_warps) for n_warps in range(tuning.n_warps, 0, -1))
    return min((_fixed_tiling(spec, shape, config) for shape in shapes), key=cost)


def _fixed_tiling(spec: specs.Gemm, shape: LargeMGemm, config: Config) -> Tiling:
    kinds = sorted(matrix.format for matrix in spec.matrices)
    return Tiling(
        block_tiles=dict.fromkeys(kinds, shape.n_warps * shape.warp_tiles),
        warp_tiles=dict.fromkeys(kinds, shape.warp_tiles),
        m_warps=shape.m_warps,
        warp_m=shape.warp_m,
        max_stages=shape.stages,
        pipeline_bytes=1024 * config.hardware.shared_kib,
        barrier_accumulators=shape.barrier_accumulators,
        is_small_m=False,
    )


def _codebook_copies(kind: GGMLQuantizationType, config: Config) -> int:
    """Copies of a codebook avoid bank conflicts. They get only the shared memory that the pipeline leaves."""
    tuning = config.kernels.gpu.small_m
    spare = 1024 * config.hardware.shared_kib // tuning.blocks_per_sm - pipeline_bytes(config)
    budget = min(1024 * tuning.codebook_kib, spare)
    return next((copies for copies in CODEBOOK_COPIES if 0 < copies * codebook_bytes(kind) <= budget), 1)


def _overread_bytes(kind: GGMLQuantizationType, tiling: Tiling) -> int:
    """A block's last warp reads a whole warp's share of tiles, even where the block has fewer left."""
    return -tiling.block_tiles[kind] % tiling.warp_tiles[kind] * tile_bytes(kind)


def _stages(kind: GGMLQuantizationType, spec: specs.Gemm, tiling: Tiling, config: Config) -> int:
    if not config.hardware.async_copy:
        return 1
    split_k = spec.result.split_k if tiling.is_small_m else 1
    k_tiles = ceil_div(ceil_div(spec.inputs, SEGMENT) * k_tiles_per_segment(encoding_for(kind)), split_k)
    available = tiling.pipeline_bytes - codebook_bytes(kind) - _overread_bytes(kind, tiling) - tiling.resident_bytes
    fitting = available // stage_bytes(kind, tiling.block_tiles[kind], tiling.staged_tokens)
    return max(1, min(tiling.max_stages, k_tiles, fitting))


def _mainloops(spec: specs.Gemm, tiling: Tiling, config: Config) -> list[Mainloop]:
    first_columns = [0, *accumulate(matrix.outputs for matrix in spec.matrices)]
    mainloops, next_block = [], 0
    for kind, tiles in tiling.block_tiles.items():
        placed = []
        for operand, matrix in enumerate(spec.matrices):
            if matrix.format is kind and operand >= tiling.first_matrix:
                end_block = next_block + blocks_of(matrix, tiling.block_tiles)
                placed.append(PlacedMatrix(operand, matrix.outputs, first_columns[operand], next_block, end_block))
                next_block = end_block
        if not placed:
            continue
        if tiling.uses_wgmma and warpgroup_gemm.is_superblock(kind):
            stages = max(2, (tiling.pipeline_bytes - SWIZZLE_BYTES) // warpgroup_gemm.stage_bytes(kind, tiling.block_m))
            mainloops.append(Mainloop(kind, tiles, 1, stages, 1, tuple(placed), uses_wgmma=True))
        else:
            copies = _codebook_copies(kind, config) if tiling.is_small_m else 1
            stages = _stages(kind, spec, tiling, config)
            mainloops.append(Mainloop(kind, tiles, tiling.warp_tiles[kind], stages, copies, tuple(placed)))
    return mainloops


def _shared_bytes(mainloop: Mainloop, tiling: Tiling) -> int:
    kind = mainloop.format
    if mainloop.uses_wgmma:
        return mainloop.stages * warpgroup_gemm.stage_bytes(kind, tiling.block_m) + SWIZZLE_BYTES
    pipeline = mainloop.stages * stage_bytes(kind, mainloop.block_tiles, tiling.staged_tokens)
    codebooks = mainloop.codebook_copies * codebook_bytes(kind)
    return tiling.resident_bytes + codebooks + pipeline + _overread_bytes(kind, tiling)


def _function(name: str, max_tokens: int, spec: specs.Gemm, tiling: Tiling, config: Config) -> GemmFunction:
    hardware, small_m = config.hardware, config.kernels.gpu.small_m
    mainloops = _mainloops(spec, tiling, config)
    blocks = mainloops[-1].matrices[-1].end_block if mainloops else 0
    n_warps = max((ceil_div(mainloop.block_tiles, mainloop.warp_tiles) for mainloop in mainloops), default=1)
    shared_bytes = max((_shared_bytes(mainloop, tiling) for mainloop in mainloops), default=0)
    if tiling.is_small_m and hardware.dependent_launch and blocks * spec.result.split_k <= hardware.compute_units:
        # Blocks that launch early would pair up on the first free SMs, unless two cannot fit on one.
        shared_bytes = max(shared_bytes, 1024 * (hardware.shared_kib // 2 + 1))
    shares_an_sm = tiling.is_small_m and tiling.block_m <= 32
    overlaps = hardware.dependent_launch or config.megakernel.enabled
    reads_weights_once = tiling.is_small_m or tiling.block_m == mma_tokens(hardware.matrix)
    return GemmFunction(
        name=name,
        max_tokens=max_tokens,
        warps=warpgroup_gemm.WARPS if tiling.uses_wgmma else n_warps * tiling.m_warps,
        shared_bytes=shared_bytes,
        constants={
            "segments": ceil_div(spec.inputs, SEGMENT),
            "matrices": len(spec.matrices),
            "blocks": blocks,
            "small_m": tiling.is_small_m,
            "barrier_accumulators": tiling.barrier_accumulators,
            "m_warps": tiling.m_warps,
            "producer_bytes": tiling.producer_bytes,
            "resident_segments": tiling.resident_segments,
            "resident_bytes": tiling.resident_bytes,
            "prefetch_bytes": 1024 * small_m.prefetch_kib * (tiling.is_small_m and not hardware.dependent_launch),
            "prefetch_bytes_in_flight": 1024 * small_m.prefetch_in_flight_kib * (tiling.is_small_m and overlaps),
            "streams_weights": small_m.evict_first and reads_weights_once,
            "warp_m_fragments": tiling.warp_m // mma_tokens(hardware.matrix),
        },
        live_registers=max(tiling.warp_tiles.values()) * tiling.warp_m,
        settings="kernels.gpu.small_m" if tiling.is_small_m else "kernels.gpu.large_m or .mid_m",
        resident_blocks=config.kernels.gpu.small_m.blocks_per_sm if shares_an_sm else 1,
        outputs_only=spec.outputs_only,
        mainloops=tuple(mainloops),
    )
