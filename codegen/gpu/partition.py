"""Spreads a few-row product over the chip.

Such a product takes as long as its busiest multiprocessor needs to read its share of the weights. So the plan looks
for the number of slices, and of tiles in a block, that makes that share smallest. Costs are counted in bytes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gguf import GGMLQuantizationType

from luce.codegen.formats import encoding_for
from luce.codegen.gpu.layout import INPUT_STRIDE, SPAN, TILE_OUTPUTS, span_bytes, tile_bytes
from luce.codegen.gpu.specs import Matrix
from luce.codegen.plan import ceil_div
from luce.conf.schema import Config

FEW_ROWS = 32
MOST_SLICES = 8
# A warp's step costs about as much as reading a Q4_K tile, however few bytes the block has.
WARP_STEP_BYTES = 2304
# Filling and draining a block's ring of stages, in spans.
RAMP_SPANS = 2
# A slice's sums for one output are written and read again, for a typical 16 rows.
PARTIAL_BYTES = 2 * 4 * 16

BlockTiles = Mapping[GGMLQuantizationType, int]


@dataclass(frozen=True)
class Partition:
    slices: int
    block_tiles: BlockTiles


def stage_bytes(kind: GGMLQuantizationType, tiles: int, rows: int) -> int:
    return tiles * tile_bytes(kind) + rows * INPUT_STRIDE[encoding_for(kind)]


def ring_bytes(config: Config) -> int:
    return 1024 * min(config.kernels.gpu.few.shared_kib, config.hardware.shared_kib)


def blocks_of(matrix: Matrix, block_tiles: BlockTiles) -> int:
    return ceil_div(matrix.outputs, TILE_OUTPUTS * block_tiles[matrix.format])


def partition(matrices: Sequence[Matrix], inputs: int, slice_counts: Sequence[int], config: Config) -> Partition:
    spans, units = ceil_div(inputs, SPAN), config.hardware.units
    least_step = config.kernels.gpu.few.min_warps * WARP_STEP_BYTES

    def cost(choice: Partition) -> float:
        waves = ceil_div(choice.slices * sum(blocks_of(m, choice.block_tiles) for m in matrices), units)
        step = max(least_step, *(tiles * span_bytes(kind) for kind, tiles in choice.block_tiles.items()))
        partials = choice.slices * sum(m.outputs for m in matrices) * PARTIAL_BYTES / units
        return waves * (ceil_div(spans, choice.slices) * step + RAMP_SPANS * least_step) + partials

    shares = list(_even_shares({m.format for m in matrices}, config))
    return min((Partition(slices, tiles) for slices in slice_counts if slices <= spans for tiles in shares), key=cost)


def _even_shares(kinds: set[GGMLQuantizationType], config: Config) -> Iterator[BlockTiles]:
    """Tiles for a block of each type, such that all blocks read about as many bytes; the smallest first."""
    # Copies overlap the arithmetic only with stages to spare; without them, other blocks have to.
    room = ring_bytes(config) // (3 if config.hardware.async_copy else 1)
    max_warps = config.kernels.gpu.few.max_warps
    most = {k: max(1, min(max_warps, (room - stage_bytes(k, 0, FEW_ROWS)) // tile_bytes(k))) for k in sorted(kinds)}
    for share in sorted({tiles * span_bytes(kind) for kind in kinds for tiles in range(1, most[kind] + 1)}):
        yield {kind: max(1, min(limit, share // span_bytes(kind))) for kind, limit in most.items()}
