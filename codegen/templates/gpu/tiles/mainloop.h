// The thread block's GEMM mainloop: a multistage cp.async pipeline over K tiles, as in CUTLASS and Marlin.
//
// Decode is bound by memory bandwidth, so the pipeline keeps STAGES - 1 K tiles in flight while one is multiplied,
// with one barrier for each K tile. A GPU without cp.async uses one stage, and other blocks hide its latency.
//
// Layout: shared memory starts with CODEBOOK_COPIES copies of the type's codebook, if it has one. The stages follow,
// each with one K tile of the block's weights and then of its activations.
// Work: the warps form a grid. Each takes WARP_TILES weight tiles along N, and WARP_M tokens along M.
#pragma once
#include "gpu/tiles/warp_gemm.h"

// One matrix of a fused GEMM, with its first column in the output and its first block in the grid.
struct Matrix {
    const uint8_t* tiles;
    int n, stored_n;  // the GEMM reads the first n of the matrix's stored_n rows
    int first_column, first_block;
    const float* bias = nullptr;
};

template <class Spec, class Format, int BLOCK_TILES, int WARP_TILES, int STAGES, int CODEBOOK_COPIES>
struct BlockGemm {
    using Weights = WeightTile<Format>;
    using Encoding = typename Weights::Encoding;
    static constexpr int THREADS = 32 * Spec::WARPS;
    static constexpr int WARP_M = Spec::WARP_M_FRAGMENTS * Layout::COLUMNS;
    static constexpr int K_TILES = Spec::SEGMENTS * SEGMENT / Weights::K;
    static constexpr int PREFETCH_DEPTH = STAGES > 1 ? STAGES - 1 : 1;
    static constexpr int WEIGHT_BYTES = BLOCK_TILES * Weights::BYTES;
    static constexpr int ACTIVATION_BYTES = Spec::M_WARPS * WARP_M * Encoding::STRIDE;
    static constexpr int STAGE_BYTES = WEIGHT_BYTES + ACTIVATION_BYTES;
    static constexpr int CODEBOOK_BYTES = CODEBOOK_COPIES * Weights::CODEBOOK_BYTES;
    // A warp may multiply tiles beyond the block's, and never stores the results. Those reads must stay in bounds.
    static_assert(CODEBOOK_BYTES + STAGES * STAGE_BYTES +
                      (round_up(BLOCK_TILES, WARP_TILES) - BLOCK_TILES) * Weights::BYTES <=
                  Spec::SHARED_BYTES);

    WarpGemm<Format, WARP_TILES, Spec::WARP_M_FRAGMENTS, Spec::BARRIER_ACCUMULATORS> warp_gemm;
    int matrix_tiles, first_tile, tiles, warp_tile, warp_m;

    DEVICE BlockGemm(const Matrix& matrix, int block)
        : matrix_tiles(ceil_div(matrix.stored_n, 16)),
          first_tile((block - matrix.first_block) * BLOCK_TILES),
          tiles(min(BLOCK_TILES, ceil_div(matrix.n, 16) - first_tile)) {}

    using Copier = StridedCopier<THREADS, WEIGHT_BYTES>;

    DEVICE Copier weight_copier(const Matrix& matrix, int k_tile) const {
        return {matrix.tiles + (size_t(k_tile) * matrix_tiles + first_tile) * Weights::BYTES, tiles * Weights::BYTES,
                matrix_tiles * Weights::BYTES};
    }

    // Copies the codebook to shared memory, and returns this lane's view of it.
    static DEVICE CodebookView load_codebook() {
        const CodebookView source = global_codebook<Format>();
        if constexpr (CODEBOOK_COPIES > 1) {
            UNROLL for (int start = 0; start < CODEBOOK_BYTES / 16; start += THREADS)
                if (int chunk = start + threadIdx.x; chunk < CODEBOOK_BYTES / 16) {
                    uint32_t word = source[4 * chunk / CODEBOOK_COPIES];
                    Registers{{word, word, word, word}}.store(shared_memory() + 16 * chunk);
                }
        } else if constexpr (CODEBOOK_BYTES > 0) {
            StridedCopier<THREADS, CODEBOOK_BYTES>(reinterpret_cast<const uint8_t*>(source.first), CODEBOOK_BYTES, 0)
                .copy_next(shared_memory());
        }
        return {reinterpret_cast<const uint32_t*>(shared_memory()) + lane_index() % CODEBOOK_COPIES, CODEBOOK_COPIES};
    }

    // Runs the mainloop, and returns whether this warp has results. activations.copy_next(to) must fetch one K tile.
    template <class ActivationCopier, class Wait>
    DEVICE bool run(Copier weights, ActivationCopier activations, int k_tiles, int rows, Wait wait) {
        uint8_t* const first_stage = shared_memory() + CODEBOOK_BYTES;
        uint8_t* const last_stage = first_stage + (STAGES - 1) * STAGE_BYTES;
        // The prologue. Weights do not depend on the previous op, so their loads start before wait().
        for (int k_tile = 0; k_tile < min(PREFETCH_DEPTH, k_tiles); k_tile++)
            weights.copy_next(first_stage + k_tile * STAGE_BYTES);
        const CodebookView codebook = load_codebook();
        wait();
        for (int k_tile = 0; k_tile < PREFETCH_DEPTH; k_tile++) {
            if (k_tile < k_tiles) activations.copy_next(first_stage + k_tile * STAGE_BYTES + WEIGHT_BYTES);
            async_commit_group();
        }

        warp_tile = warp_index() / Spec::M_WARPS * WARP_TILES;
        warp_m = warp_index() % Spec::M_WARPS * WARP_M;
        bool has_work = warp_tile < tiles && warp_m < rows;
        uint8_t *stage = first_stage, *free_stage = last_stage;
        auto refill = [&](int k_tile, uint8_t* into) {
            if (k_tile < k_tiles) {
                weights.copy_next(into);
                activations.copy_next(into + WEIGHT_BYTES);
            }
            async_commit_group();
        };
        _Pragma("unroll 1") for (int k_tile = 0; k_tile < k_tiles; k_tile++) {
            async_wait_group<PREFETCH_DEPTH - 1>();
            __syncthreads();  // this K tile has arrived, and every warp is done with the previous one
            if constexpr (STAGES > 1) refill(k_tile + PREFETCH_DEPTH, free_stage);
            if (has_work)
                warp_gemm.accumulate(stage + warp_tile * Weights::BYTES, codebook,
                                     stage + WEIGHT_BYTES + warp_m * Encoding::STRIDE);
            if constexpr (STAGES == 1) {
                __syncthreads();
                refill(k_tile + 1, stage);
            }
            free_stage = stage;
            stage = stage == last_stage ? first_stage : stage + STAGE_BYTES;
        }
        return has_work;
    }

    // The epilogue's hook: calls store(m, n, value) for each of this thread's accumulators that is in bounds.
    template <class Store>
    DEVICE void for_each_accumulator(const Matrix& matrix, int rows, Store store) const {
        UNROLL for (int t = 0; t < WARP_TILES; t++)
            UNROLL for (int f = 0; f < Spec::WARP_M_FRAGMENTS; f++)
                UNROLL for (int i = 0; i < Layout::ACC_SIZE; i++) {
                    int n = (first_tile + warp_tile + t) * 16 + Layout::row(Layout::lane_row_of_acc(i));
                    int m = warp_m + f * Layout::COLUMNS + Layout::column_of_acc(i);
                    if (warp_tile + t < BLOCK_TILES && n < matrix.n && m < rows) store(m, n, warp_gemm.acc[t][f][i]);
                }
    }
};
