// out = W x, for one matrix of a fused product. The same code serves few rows and many; only the Shape differs.
//
// A block takes a run of tiles, a run of rows and one slice of the steps. Each step of its weights and inputs passes
// through a ring of stages in shared memory. The weights start to arrive before the wait, as they depend on nothing.
// A type's codebook, if it has one, lies before the ring.
// Warps form a grid: WARP_TILES tiles each in one direction, WARP_GROUPS groups of rows in the other.
#pragma once
#include "gpu/tiles/multiply.h"
#include "gpu/tiles/partials.h"

struct Matrix {
    const uint8_t* tiles;
    int outputs, first_column, first_block;
};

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

    template <class Format, int BLOCK_TILES, int WARP_TILES, int STAGES, class Wait>
    static DEVICE void multiply(const Pass& pass, const Operands& operands, const Item& item, const Matrix& matrix, Wait wait) {
        using Weights = Tile<Format>;
        using Encoding = typename Weights::Encoding;
        // A warp may multiply tiles beyond the block's, as long as it can read them; it never stores those.
        constexpr int WEIGHT_BYTES = BLOCK_TILES * Weights::BYTES, INPUT_BYTES = BLOCK_ROWS * Encoding::STRIDE;
        constexpr int STAGE_BYTES = WEIGHT_BYTES + INPUT_BYTES, AHEAD = STAGES > 1 ? STAGES - 1 : 1;
        static_assert(Weights::BOOK_BYTES + STAGES * STAGE_BYTES + (round_up(BLOCK_TILES, WARP_TILES) - BLOCK_TILES) * Weights::BYTES <= Shape::SHARED_BYTES);

        int matrix_tiles = ceil_div(matrix.outputs, 16), first_tile = (item.block - matrix.first_block) * BLOCK_TILES;
        int tiles = min(BLOCK_TILES, matrix_tiles - first_tile);
        int rows = min(BLOCK_ROWS, rows_of(pass.counts()) - item.first_row);
        constexpr int STEPS = Shape::SPANS * SPAN / Weights::INPUTS;
        int first_step = item.slice * STEPS / item.slices, steps = (item.slice + 1) * STEPS / item.slices - first_step;

        RunCopier<THREADS, WEIGHT_BYTES> weights(
            matrix.tiles + (size_t(first_step) * matrix_tiles + first_tile) * Weights::BYTES, tiles * Weights::BYTES, matrix_tiles * Weights::BYTES);
        RunCopier<THREADS, INPUT_BYTES> inputs(
            operands.in.template of<Encoding>() + input_offset<Encoding>(first_step, item.first_row), rows * Encoding::STRIDE, input_offset<Encoding>(1, 0));

        uint8_t *const ring = shared_memory() + Weights::BOOK_BYTES, *const last = ring + (STAGES - 1) * STAGE_BYTES;
        if constexpr (Weights::BOOK_BYTES > 0)
            RunCopier<THREADS, Weights::BOOK_BYTES>(reinterpret_cast<const uint8_t*>(book_of<Format>()), Weights::BOOK_BYTES, 0).copy_next(shared_memory());
        const uint32_t* book = reinterpret_cast<const uint32_t*>(shared_memory());
        for (int step = 0; step < min(AHEAD, steps); step++) weights.copy_next(ring + step * STAGE_BYTES);
        wait();
        for (int step = 0; step < AHEAD; step++) {
            if (step < steps) inputs.copy_next(ring + step * STAGE_BYTES + WEIGHT_BYTES);
            close_copies();
        }

        int warp_tile = warp_index() / Shape::ROW_WARPS * WARP_TILES, warp_row = warp_index() % Shape::ROW_WARPS * WARP_ROWS;
        bool has_work = warp_tile < tiles && warp_row < rows;
        WarpProduct<Format, WARP_TILES, Shape::WARP_GROUPS, Shape::FIRM_SUMS> product;
        uint8_t *stage = ring, *vacant = last;
        auto refill = [&](int step, uint8_t* into) {
            if (step < steps) weights.copy_next(into), inputs.copy_next(into + WEIGHT_BYTES);
            close_copies();
        };
        _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
            await_copies<AHEAD - 1>();
            __syncthreads();  // this step has arrived, and every warp is done with the one before it
            if constexpr (STAGES > 1) refill(step + AHEAD, vacant);
            if (has_work) product.add(stage + warp_tile * Weights::BYTES, book, stage + WEIGHT_BYTES + warp_row * Encoding::STRIDE);
            if constexpr (STAGES == 1) {
                __syncthreads();
                refill(step + 1, stage);
            }
            vacant = stage;
            stage = stage == last ? ring : stage + STAGE_BYTES;
        }
        if (!has_work) return;

        // Read again, not kept: the loop has no registers to spare.
        rows = rows_of(pass.counts()) - item.first_row;
        float* out = operands.out.at(rows_of(pass.bound), item.slice, item.first_row) + matrix.first_column;
        UNROLL for (int t = 0; t < WARP_TILES; t++)
            UNROLL for (int g = 0; g < Shape::WARP_GROUPS; g++)
                UNROLL for (int i = 0; i < Layout::SUMS; i++) {
                    int output = (first_tile + warp_tile + t) * 16 + Layout::row(Layout::own_of_sum(i));
                    int row = warp_row + g * Layout::GROUP + Layout::column_of_sum(i);
                    if (warp_tile + t < BLOCK_TILES && output < matrix.outputs && row < rows) out[row * Shape::Result::STRIDE + output] = product.sums[t][g][i];
                }
    }
};
