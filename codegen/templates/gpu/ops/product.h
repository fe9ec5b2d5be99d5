// out = W x, for one matrix of a fused product. The same code serves few rows and many; only the Shape differs.
//
// A block (ring.h) takes a run of tiles, a run of rows and one slice of the steps.
#pragma once
#include "gpu/tiles/partials.h"
#include "gpu/tiles/ring.h"

template <class Shape>
struct Product {
    static constexpr int THREADS = 32 * Shape::WARPS, WARP_ROWS = Shape::WARP_GROUPS * Layout::GROUP;
    static constexpr int BLOCK_ROWS = Shape::ROW_WARPS * WARP_ROWS, SHARED_BYTES = Shape::SHARED_BYTES;
    using Result = Partials<typename Shape::Result>;

    struct Operands {
        Result out;
        Encoded in;
        const uint8_t* matrices[Shape::MATRICES];
    };

    static LUCE_INLINE int rows_of(const Counts& counts) { return Shape::ON_OUTPUTS ? counts.outputs : counts.rows; }
    static LUCE_INLINE int row_blocks(const Counts& bound) { return Shape::FEW ? 1 : ceil_div(rows_of(bound), BLOCK_ROWS); }
    static LUCE_INLINE int slices_of(const Counts& bound) { return Shape::FEW || rows_of(bound) <= Shape::Result::SLICED_ROWS ? Shape::Result::SLICES : 1; }
    static LUCE_INLINE int items(const Counts& bound) { return row_blocks(bound) * slices_of(bound) * Shape::BLOCKS; }

    // Blocks with the same weights are neighbours, so that all but the first find them in the cache.
    struct Item {
        int first_row, slice, slices, block;

        DEVICE Item(const Counts& bound, int item) {
            slices = slices_of(bound);
            first_row = item % row_blocks(bound) * BLOCK_ROWS;
            item /= row_blocks(bound);
            block = item % Shape::BLOCKS;
            slice = item / Shape::BLOCKS;
        }
    };

    template <class Format, int BLOCK_TILES, int WARP_TILES, int STAGES, int BOOK_COPIES, class Wait>
    static DEVICE void multiply(const Pass& pass, const Operands& operands, const Item& item, const Matrix& matrix, Wait wait) {
        using Block = BlockProduct<Shape, Format, BLOCK_TILES, WARP_TILES, STAGES, BOOK_COPIES>;
        using Encoding = typename Block::Encoding;
        Block block(matrix, item.block);
        int rows = min(BLOCK_ROWS, rows_of(pass.counts()) - item.first_row);
        int first_step = item.slice * Block::STEPS / item.slices, steps = (item.slice + 1) * Block::STEPS / item.slices - first_step;
        auto weights = block.weights_from(matrix, first_step);
        RunCopier<THREADS, Block::INPUT_BYTES> inputs(
            operands.in.template of<Encoding>() + input_offset<Encoding>(first_step, item.first_row), rows * Encoding::STRIDE, input_offset<Encoding>(1, 0));
        if (!block.run(weights, inputs, steps, rows, wait)) return;

        // Read again, not kept: the loop has no registers to spare.
        rows = rows_of(pass.counts()) - item.first_row;
        float* out = operands.out.at(rows_of(pass.bound), item.slice, item.first_row) + matrix.first_column;
        block.each_sum(matrix, rows, [&](int row, int output, float sum) {
            if constexpr (Shape::CAP > 0) sum = Shape::CAP * tanhf(sum * (1 / Shape::CAP));
            out[row * Shape::Result::STRIDE + output] = sum;
        });
    }
};
