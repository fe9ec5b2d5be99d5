"""The GPU functions of a product: one for each group of few rows, and tiled ones beyond."""

from dataclasses import dataclass
from itertools import accumulate

from gguf import GGMLQuantizationType

from luce.codegen.formats import encoding_for
from luce.codegen.gpu import specs
from luce.codegen.gpu.functions import ANY_ROWS, Function
from luce.codegen.gpu.layout import SPAN, row_group, steps_per_span
from luce.codegen.gpu.partition import FEW_ROWS, BlockTiles, blocks_of, partition, ring_bytes, stage_bytes
from luce.codegen.plan import ceil_div
from luce.conf.schema import Config

MIDDLE_ROWS = 64


@dataclass(frozen=True)
class Placed:
    """One matrix of a product: its operand, where its columns start, and the blocks that work on it."""

    operand: int
    outputs: int
    first_column: int
    first_block: int
    end_block: int


@dataclass(frozen=True)
class Part:
    """The matrices of one type. Their blocks follow one another, and share one body of code."""

    format: GGMLQuantizationType
    block_tiles: int
    stages: int
    matrices: tuple[Placed, ...]


@dataclass(frozen=True)
class ProductFunction(Function):
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True)
class Block:
    tiles: BlockTiles
    warp_tiles: int
    row_warps: int
    warp_rows: int
    most_stages: int
    ring_bytes: int
    few: bool


def product_functions(name: str, spec: specs.Product, config: Config) -> list[ProductFunction]:
    group, many = row_group(config.hardware.matrix), config.kernels.gpu.many
    few_tiles = partition(spec.matrices, spec.inputs, [spec.result.slices], config).block_tiles
    blocks = {
        rows: Block(few_tiles, 1, 1, rows, ANY_ROWS, ring_bytes(config), few=True)
        for rows in range(group, FEW_ROWS + 1, group)
    }
    many_tiles = dict.fromkeys(few_tiles, many.tile_warps * many.warp_tiles)
    room = 1024 * config.hardware.shared_kib
    if many.row_warps * many.warp_rows > MIDDLE_ROWS:
        blocks[MIDDLE_ROWS] = Block(many_tiles, many.warp_tiles, 2, MIDDLE_ROWS // 2, many.stages, room, few=False)
    blocks[ANY_ROWS] = Block(many_tiles, many.warp_tiles, many.row_warps, many.warp_rows, many.stages, room, few=False)

    limit = config.batch.outputs if spec.on_outputs else config.batch.rows
    last = min(rows for rows in blocks if rows >= limit)
    return [_function(name, rows, spec, block, config) for rows, block in blocks.items() if rows <= last]


def _function(name: str, most_rows: int, spec: specs.Product, block: Block, config: Config) -> ProductFunction:
    spans, rows = ceil_div(spec.inputs, SPAN), block.row_warps * block.warp_rows
    columns = [0, *accumulate(matrix.outputs for matrix in spec.matrices)]
    parts, blocks = [], 0
    for kind, tiles in block.tiles.items():
        placed = []
        for operand, matrix in enumerate(spec.matrices):
            if matrix.format is kind:
                first, blocks = blocks, blocks + blocks_of(matrix, block.tiles)
                placed.append(Placed(operand, matrix.outputs, columns[operand], first, blocks))
        steps = ceil_div(spans * steps_per_span(encoding_for(kind)), spec.result.slices if block.few else 1)
        stages = min(block.most_stages, steps + 1, block.ring_bytes // stage_bytes(kind, tiles, rows))
        parts.append(Part(kind, tiles, max(stages, 1) if config.hardware.async_copy else 1, tuple(placed)))
    return ProductFunction(
        name=f"{name}_{'many' if most_rows == ANY_ROWS else f'rows{most_rows}'}",
        most_rows=most_rows,
        warps=max(block.tiles.values()) // block.warp_tiles * block.row_warps,
        shared_bytes=max(part.stages * stage_bytes(part.format, part.block_tiles, rows) for part in parts),
        constants={
            "spans": spans,
            "matrices": len(spec.matrices),
            "blocks": blocks,
            "few": block.few,
            "warp_tiles": block.warp_tiles,
            "row_warps": block.row_warps,
            "warp_groups": block.warp_rows // row_group(config.hardware.matrix),
        },
        held_registers=block.warp_tiles * block.warp_rows,
        settings="kernels.gpu.few" if block.few else "kernels.gpu.many",
        parts=tuple(parts),
    )
