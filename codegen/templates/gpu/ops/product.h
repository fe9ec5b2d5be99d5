// out = W x, for one matrix of a fused product. The same code serves few rows and many; only the Shape differs.
//
// A block takes a run of tiles, a run of rows and one slice of the steps. Each step of its weights and inputs passes
// through a ring of stages in shared memory. The weights start to arrive before the wait, as they depend on nothing.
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
    static LUCE_INLINE int items(const Counts& bound) { return row_blocks(bound) * Result::slices(rows_of(bound)) * Shape::BLOCKS; }

    // Blocks with the same weights are neighbours, so that all but the first find them in the cache.
    struct Item {
        int first_row, slice, slices, block;

        DEVICE Item(const Counts& bound, int item) {
            slices = Shape::FEW ? Shape::Result::SLICES : Result::slices(rows_of(bound));
            first_row = item % row_blocks(bound) * BLOCK_ROWS;
            item /= row_blocks(bound);
            block = item % Shape::BLOCKS;
            slice = item / Shape::BLOCKS;
        }
    };

    template <class Format, int BLOCK_TILES, int STAGES, class Wait>
    static DEVICE void multiply(const Pass& pass, const Operands& operands, const Item& item, const Matrix& matrix, Wait wait) {
        using Weights = Tile<Format>;
        using Encoding = typename Weights::Encoding;
        constexpr int WEIGHT_BYTES = BLOCK_TILES * Weights::BYTES, INPUT_BYTES = BLOCK_ROWS * Encoding::STRIDE;
        constexpr int STAGE_BYTES = WEIGHT_BYTES + INPUT_BYTES, AHEAD = STAGES - 1;
        static_assert(STAGES * STAGE_BYTES <= Shape::SHARED_BYTES && BLOCK_TILES % Shape::WARP_TILES == 0);

        int matrix_tiles = ceil_div(matrix.outputs, 16), first_tile = (item.block - matrix.first_block) * BLOCK_TILES;
        int tiles = min(BLOCK_TILES, matrix_tiles - first_tile);
        int rows = min(BLOCK_ROWS, rows_of(pass.counts()) - item.first_row);
        constexpr int STEPS = Shape::SPANS * SPAN / Weights::INPUTS;
        int first_step = item.slice * STEPS / item.slices, steps = (item.slice + 1) * STEPS / item.slices - first_step;
        const uint8_t* inputs = std::is_same_v<Encoding, Q256> ? operands.in.q256 : std::is_same_v<Encoding, Q32> ? operands.in.q32 : operands.in.halves;

        auto stage = [&](int step) { return shared_memory() + unsigned(step) % STAGES * STAGE_BYTES; };
        auto fetch_weights = [&](int step) {
            const uint8_t* from = matrix.tiles + (size_t(first_step + step) * matrix_tiles + first_tile) * Weights::BYTES;
            if (step < steps) copy_to_shared<THREADS, WEIGHT_BYTES, Shape::EVICT_WEIGHTS>(stage(step), from, tiles * Weights::BYTES);
        };
        auto fetch_inputs = [&](int step) {
            const uint8_t* from = inputs + input_offset<Encoding>(first_step + step, item.first_row);
            if (step < steps) copy_to_shared<THREADS, INPUT_BYTES>(stage(step) + WEIGHT_BYTES, from, rows * Encoding::STRIDE);
            close_copies();
        };

        for (int step = 0; step < AHEAD; step++) fetch_weights(step);
        wait();
        for (int step = 0; step < AHEAD; step++) fetch_inputs(step);

        int warp_tile = warp_index() / Shape::ROW_WARPS * Shape::WARP_TILES, warp_row = warp_index() % Shape::ROW_WARPS * WARP_ROWS;
        bool has_work = warp_tile < tiles && warp_row < rows;
        WarpProduct<Format, Shape::WARP_TILES, Shape::WARP_GROUPS> product;
        for (int step = 0; step < steps; step++) {
            if constexpr (AHEAD > 0) await_copies<AHEAD - 1>();
            __syncthreads();  // this step has arrived, and the stage of the one before it is free
            fetch_weights(step + AHEAD);
            fetch_inputs(step + AHEAD);
            if constexpr (AHEAD == 0) {
                await_copies<0>();
                __syncthreads();
            }
            if (has_work) product.add(stage(step) + warp_tile * Weights::BYTES, stage(step) + WEIGHT_BYTES + warp_row * Encoding::STRIDE);
        }
        if (!has_work) return;

        float* out = operands.out.at(rows_of(pass.bound), item.slice, item.first_row) + matrix.first_column;
        UNROLL for (int t = 0; t < Shape::WARP_TILES; t++)
            UNROLL for (int g = 0; g < Shape::WARP_GROUPS; g++)
                UNROLL for (int i = 0; i < Layout::SUMS; i++) {
                    int output = (first_tile + warp_tile + t) * 16 + Layout::row(Layout::own_of_sum(i));
                    int row = warp_row + g * Layout::GROUP + Layout::column_of_sum(i);
                    if (output < matrix.outputs && row < rows) out[row * Shape::Result::STRIDE + output] = product.sums[t][g][i];
                }
    }
};
