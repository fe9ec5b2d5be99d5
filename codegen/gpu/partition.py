"""Partitions a small-M GEMM among the SMs.

Such a GEMM is bound by memory bandwidth, and takes as long as its busiest SM needs to read its share of the weights.
So the cost model looks for the split-K factor and the tiles per block that minimize that share.
Costs are counted in bytes read.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gguf import GGMLQuantizationType

from luce.codegen.formats import Encoding, encoding_for
from luce.codegen.gpu.layout import ACTIVATION_STRIDE, SEGMENT, TILE_N, codebook_bytes, segment_bytes, tile_bytes
from luce.codegen.gpu.specs import Matrix
from luce.codegen.plan import ceil_div, round_up
from luce.conf.schema import Config

MAX_SPLIT_K = 8
# For batch invariance, split-K must not depend on M. It is chosen for this M.
TYPICAL_M = 24
# The size of a Q4_K tile. An iteration of the mainloop takes as long as reading `min_tiles` of these, or longer.
REFERENCE_TILE_BYTES = 2304
# A type with smaller tiles than this is no faster, because it has more to unpack.
MIN_TILE_COST = 2176
# Filling and draining a block's pipeline takes about this many iterations.
PIPELINE_RAMP = 2
# Unpacking a tile costs about as much as multiplying it with this many tokens.
UNPACK_COST_TOKENS = 8
# An SM divides its warps among this many warp schedulers, and a block waits for the busiest.
SCHEDULERS = 4

# The number of weight tiles for each weight type.
BlockTiles = Mapping[GGMLQuantizationType, int]


@dataclass(frozen=True)
class Partition:
    split_k: int
    block_tiles: BlockTiles


def stage_bytes(kind: GGMLQuantizationType, tiles: int, m: int) -> int:
    return tiles * tile_bytes(kind) + m * ACTIVATION_STRIDE[encoding_for(kind)]


def pipeline_bytes(config: Config) -> int:
    return 1024 * min(config.kernels.gpu.small_m.shared_kib, config.hardware.shared_kib)


def blocks_of(matrix: Matrix, block_tiles: BlockTiles) -> int:
    return ceil_div(matrix.outputs, TILE_N * block_tiles[matrix.format])


def warp_tiles_for(tiles: int, config: Config) -> int:
    return ceil_div(tiles, config.kernels.gpu.small_m.max_warps)


def choose_split_k(matrices: Sequence[Matrix], k: int, config: Config) -> int:
    choices = range(1, min(MAX_SPLIT_K, ceil_div(k, SEGMENT)) + 1)
    return partition(matrices, k, choices, TYPICAL_M, config).split_k


def partition(matrices: Sequence[Matrix], k: int, split_k_choices: Sequence[int], m: int, config: Config) -> Partition:
    tuning = config.kernels.gpu.small_m
    blocks_per_wave = config.hardware.compute_units * tuning.blocks_per_sm
    min_iteration_cost = tuning.min_tiles * REFERENCE_TILE_BYTES
    compute_to_memory = (m + UNPACK_COST_TOKENS) / (tuning.balanced_tokens + UNPACK_COST_TOKENS)

    def iteration_cost(kind: GGMLQuantizationType, tiles: int) -> float:
        memory_cost = max(min_iteration_cost, tiles * _tile_cost(kind))
        if encoding_for(kind) is Encoding.FLOAT:
            return memory_cost
        scheduled_tiles = round_up(tiles, SCHEDULERS * warp_tiles_for(tiles, config))
        return max(memory_cost, scheduled_tiles * _tile_cost(kind) * compute_to_memory)

    def cost(choice: Partition) -> float:
        blocks = choice.split_k * sum(blocks_of(matrix, choice.block_tiles) for matrix in matrices)
        iterations = ceil_div(ceil_div(k, SEGMENT), choice.split_k)
        slowest_iteration = max(iteration_cost(kind, tiles) for kind, tiles in choice.block_tiles.items())
        block_cost = iterations * slowest_iteration + PIPELINE_RAMP * min_iteration_cost
        partials_cost = 4 * m * choice.split_k * sum(matrix.outputs for matrix in matrices) / blocks_per_wave
        return ceil_div(blocks, blocks_per_wave) * block_cost + partials_cost

    tilings = list(_balanced_tilings(sorted({matrix.format for matrix in matrices}), m, config))
    return min((Partition(split_k, tiles) for split_k in split_k_choices for tiles in tilings), key=cost)


def _tile_cost(kind: GGMLQuantizationType) -> int:
    return max(segment_bytes(kind), MIN_TILE_COST)


def _max_block_tiles(kind: GGMLQuantizationType, m: int, config: Config) -> int:
    tuning = config.kernels.gpu.small_m
    # Copies overlap the MMAs only if there are spare stages. Without cp.async, other blocks provide the overlap.
    min_stages = 1 if not config.hardware.async_copy else tuning.min_stages if m <= TYPICAL_M else 2
    weight_bytes = pipeline_bytes(config) // min_stages - stage_bytes(kind, 0, m) - codebook_bytes(kind)
    # More warps would leave a thread too few registers for its accumulators.
    register_limit = 32 if m <= TYPICAL_M else 16 if m <= 32 else min(tuning.wide_tiles, tuning.max_warps)
    return max(1, min(tuning.max_tiles, register_limit, weight_bytes // tile_bytes(kind)))


def _balanced_tilings(kinds: Sequence[GGMLQuantizationType], m: int, config: Config) -> Iterator[BlockTiles]:
    """Yields tile counts with which the blocks of every type read about the same bytes, from the smallest up."""
    max_tiles = {kind: _max_block_tiles(kind, m, config) for kind in kinds}
    budgets = {tiles * _tile_cost(kind) for kind in kinds for tiles in range(1, max_tiles[kind] + 1)}
    for budget in sorted(budgets):
        yield {kind: max(1, min(max_tiles[kind], budget // _tile_cost(kind))) for kind in kinds}
