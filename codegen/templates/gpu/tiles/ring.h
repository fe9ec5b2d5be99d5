// One block's part of a product: a run of tiles by a run of rows.
//
// Each step of its weights and inputs passes through a ring of stages in shared memory. A type's codebook, if it has
// one, lies before the ring, in BOOK_COPIES copies. Warps form a grid: WARP_TILES tiles each in one direction,
// WARP_GROUPS groups of rows in the other.
#pragma once
#include "gpu/tiles/multiply.h"

// One matrix of a fused product: where its results and its blocks start among those of all.
struct Matrix {
    const uint8_t* tiles;
    int outputs, first_column, first_block;
};

template <class Shape, class Format, int BLOCK_TILES, int WARP_TILES, int STAGES, int BOOK_COPIES>
struct BlockProduct {
    using Weights = Tile<Format>;
    using Encoding = typename Weights::Encoding;
    static constexpr int THREADS = 32 * Shape::WARPS, WARP_ROWS = Shape::WARP_GROUPS * Layout::GROUP;
    static constexpr int STEPS = Shape::SPANS * SPAN / Weights::INPUTS, AHEAD = STAGES > 1 ? STAGES - 1 : 1;
    static constexpr int WEIGHT_BYTES = BLOCK_TILES * Weights::BYTES, INPUT_BYTES = Shape::ROW_WARPS * WARP_ROWS * Encoding::STRIDE;
    static constexpr int STAGE_BYTES = WEIGHT_BYTES + INPUT_BYTES, BOOK_BYTES = BOOK_COPIES * Weights::BOOK_BYTES;
    // A warp may multiply tiles beyond the block's, as long as it can read them; it never stores those.
    static_assert(BOOK_BYTES + STAGES * STAGE_BYTES + (round_up(BLOCK_TILES, WARP_TILES) - BLOCK_TILES) * Weights::BYTES <= Shape::SHARED_BYTES);

    WarpProduct<Format, WARP_TILES, Shape::WARP_GROUPS, Shape::FIRM_SUMS> product;
    int matrix_tiles, first_tile, tiles, warp_tile, warp_row;

    DEVICE BlockProduct(const Matrix& matrix, int block)
        : matrix_tiles(ceil_div(matrix.outputs, 16)), first_tile((block - matrix.first_block) * BLOCK_TILES), tiles(min(BLOCK_TILES, matrix_tiles - first_tile)) {}

    using Copier = RunCopier<THREADS, WEIGHT_BYTES>;

    DEVICE Copier weights_from(const Matrix& matrix, int step) const {
        return {matrix.tiles + (size_t(step) * matrix_tiles + first_tile) * Weights::BYTES, tiles * Weights::BYTES, matrix_tiles * Weights::BYTES};
    }

    static DEVICE Book fetch_book() {
        const Book original = book_of<Format>();
        if constexpr (BOOK_COPIES > 1) {
            UNROLL for (int start = 0; start < BOOK_BYTES / 16; start += THREADS)
                if (int piece = start + threadIdx.x; piece < BOOK_BYTES / 16) {
                    uint32_t word = original[4 * piece / BOOK_COPIES];
                    Words{{word, word, word, word}}.store(shared_memory() + 16 * piece);
                }
        } else if constexpr (BOOK_BYTES > 0) {
            RunCopier<THREADS, BOOK_BYTES>(reinterpret_cast<const uint8_t*>(original.first), BOOK_BYTES, 0).copy_next(shared_memory());
        }
        return {reinterpret_cast<const uint32_t*>(shared_memory()) + lane_index() % BOOK_COPIES, BOOK_COPIES};
    }

    // `inputs.copy_next(to)` fetches a step of the rows. The weights start to arrive before the wait.
    // Returns whether this warp has sums.
    template <class Inputs, class Wait>
    DEVICE bool run(Copier weights, Inputs inputs, int steps, int rows, Wait wait) {
        uint8_t *const ring = shared_memory() + BOOK_BYTES, *const last = ring + (STAGES - 1) * STAGE_BYTES;
        for (int step = 0; step < min(AHEAD, steps); step++) weights.copy_next(ring + step * STAGE_BYTES);
        const Book book = fetch_book();
        wait();
        for (int step = 0; step < AHEAD; step++) {
            if (step < steps) inputs.copy_next(ring + step * STAGE_BYTES + WEIGHT_BYTES);
            close_copies();
        }

        warp_tile = warp_index() / Shape::ROW_WARPS * WARP_TILES, warp_row = warp_index() % Shape::ROW_WARPS * WARP_ROWS;
        bool has_work = warp_tile < tiles && warp_row < rows;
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
        return has_work;
    }

    // Calls store(row, output, sum) for this thread's sums.
    template <class Store>
    DEVICE void each_sum(const Matrix& matrix, int rows, Store store) const {
        UNROLL for (int t = 0; t < WARP_TILES; t++)
            UNROLL for (int g = 0; g < Shape::WARP_GROUPS; g++)
                UNROLL for (int i = 0; i < Layout::SUMS; i++) {
                    int output = (first_tile + warp_tile + t) * 16 + Layout::row(Layout::own_of_sum(i));
                    int row = warp_row + g * Layout::GROUP + Layout::column_of_sum(i);
                    if (warp_tile + t < BLOCK_TILES && output < matrix.outputs && row < rows) store(row, output, product.sums[t][g][i]);
                }
    }
};
