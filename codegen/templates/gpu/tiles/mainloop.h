// The thread block's GEMM mainloop: a multistage cp.async pipeline over K tiles, as in CUTLASS and Marlin.
//
// Decode is bound by memory bandwidth, so the pipeline keeps STAGES - 1 K tiles in flight while one is multiplied,
// with one barrier for each K tile. A GPU without cp.async uses one stage, and other blocks hide its latency.
//
// Where the previous op may still be running, the first weights are prefetched at a limited rate. A burst would fill
// the memory system's queues, and every load of that op would wait for the whole burst.
//
// Layout: shared memory starts with CODEBOOK_COPIES copies of the type's codebook, if it has one. The stages follow,
// each with one K tile of the block's weights and then of its activations. With a fused prologue the stages hold only
// weights, and RESIDENT_BYTES before the codebook hold all the activations.
// Work: the warps form a grid. Each takes WARP_TILES weight tiles along N, and WARP_M tokens along M.
#pragma once
#include "gpu/tiles/warp_gemm.h"

// One matrix of a fused GEMM, with its first column in the output and its first block in the grid.
struct Matrix {
    const uint8_t* tiles;
    int n, stored_n;  // the GEMM reads the first n of the matrix's stored_n rows
    int first_column, first_block;
    const float* bias = nullptr;
    const float* scale = nullptr;  // multiplies the whole matrix, or each expert's
};

template <class Spec, class Format, int BLOCK_TILES, int WARP_TILES, int STAGES, int CODEBOOK_COPIES>
struct BlockGemm {
    using Weights = WeightTile<Format>;
    using Encoding = typename Weights::Encoding;
    static constexpr int THREADS = 32 * Spec::WARPS;
    static constexpr int WARP_M = Spec::WARP_M_FRAGMENTS * Layout::COLUMNS;
    static constexpr int K_TILES = Spec::SEGMENTS * SEGMENT / Weights::K;
    // With few stages, a second barrier frees each one as soon as it is used, so that all of them can be in flight.
    static constexpr bool REFILLS_AT_ONCE = STAGES == 1 || (STAGES == 2 && Spec::SMALL_M);
    static constexpr int PREFETCH_DEPTH = REFILLS_AT_ONCE ? STAGES : STAGES - 1;
    static constexpr int WEIGHT_BYTES = BLOCK_TILES * Weights::BYTES;
    static constexpr bool IS_RESIDENT = Spec::RESIDENT_BYTES > 0;
    using Resident = ResidentActivations<Encoding, Spec::RESIDENT_SEGMENTS, Spec::PRODUCER_BYTES>;
    static constexpr int TOKEN_STRIDE = IS_RESIDENT ? 0 : Encoding::STRIDE;
    static constexpr int ACTIVATION_BYTES = Spec::M_WARPS * WARP_M * TOKEN_STRIDE;
    static constexpr int STAGE_BYTES = WEIGHT_BYTES + ACTIVATION_BYTES;
    static constexpr int CODEBOOK_BYTES = CODEBOOK_COPIES * Weights::CODEBOOK_BYTES;
    // A warp may multiply tiles beyond the block's, and never stores the results. Those reads must stay in bounds.
    static_assert(Spec::RESIDENT_BYTES + CODEBOOK_BYTES + STAGES * STAGE_BYTES +
                      (round_up(BLOCK_TILES, WARP_TILES) - BLOCK_TILES) * Weights::BYTES <=
                  Spec::SHARED_BYTES);

    WarpGemm<Format, WARP_TILES, Spec::WARP_M_FRAGMENTS, Spec::BARRIER_ACCUMULATORS, TOKEN_STRIDE> warp_gemm;
    int matrix_tiles, first_tile, tiles, warp_tile, warp_m;
    int prefetched;  // the K tiles whose weights prefetch() has requested

    DEVICE BlockGemm(const Matrix& matrix, int block)
        : matrix_tiles(ceil_div(matrix.stored_n, 16)),
          first_tile((block - matrix.first_block) * BLOCK_TILES),
          tiles(min(BLOCK_TILES, ceil_div(matrix.n, 16) - first_tile)) {}

    using Copier = StridedCopier<THREADS, WEIGHT_BYTES, Spec::STREAMS_WEIGHTS>;

    DEVICE Copier weight_copier(const Matrix& matrix, int k_tile) const {
        return {matrix.tiles + (size_t(k_tile) * matrix_tiles + first_tile) * Weights::BYTES, tiles * Weights::BYTES,
                matrix_tiles * Weights::BYTES};
    }

    static DEVICE uint8_t* codebook_memory() { return shared_memory() + Spec::RESIDENT_BYTES; }
    static DEVICE uint8_t* stage_at(int index) { return codebook_memory() + CODEBOOK_BYTES + index * STAGE_BYTES; }

    static DEVICE void load_codebook() {
        const CodebookView source = global_codebook<Format>();
        if constexpr (CODEBOOK_COPIES > 1) {
            UNROLL for (int start = 0; start < CODEBOOK_BYTES / 16; start += THREADS)
                if (int chunk = start + threadIdx.x; chunk < CODEBOOK_BYTES / 16) {
                    uint32_t word = source[4 * chunk / CODEBOOK_COPIES];
                    Registers{{word, word, word, word}}.store(codebook_memory() + 16 * chunk);
                }
        } else if constexpr (CODEBOOK_BYTES > 0) {
            StridedCopier<THREADS, CODEBOOK_BYTES>(reinterpret_cast<const uint8_t*>(source.first), CODEBOOK_BYTES, 0)
                .copy_next(codebook_memory());
        }
    }

    // Starts the copies of the first weights, which do not depend on the previous op.
    // It requests about `max_bytes`, with about `bytes_in_flight` outstanding at a time. 0 means no limit.
    DEVICE void prefetch(Copier& weights, int k_tiles, int max_bytes, int bytes_in_flight) {
        const int stages = max_bytes ? min(max(max_bytes / WEIGHT_BYTES, 1), STAGES) : STAGES;
        prefetched = min(stages, k_tiles);
        _Pragma("unroll 1") for (int k_tile = 0; k_tile < prefetched; k_tile++) {
            if (bytes_in_flight) {
                async_commit_group();
                if (bytes_in_flight < 2 * WEIGHT_BYTES) async_wait_group<0>();
                else if (bytes_in_flight < 3 * WEIGHT_BYTES) async_wait_group<1>();
                else async_wait_group<2>();
            }
            weights.copy_next(stage_at(k_tile));
        }
        load_codebook();
    }

    // Initializes the accumulators with a bias of n outputs, so that the pipeline's prologue hides its latency.
    DEVICE void start_from_bias(const float* bias, int n) {
        UNROLL for (int t = 0; t < WARP_TILES; t++)
            UNROLL for (int i = 0; i < Layout::ACC_SIZE; i++) {
                const int tile = first_tile + warp_index() / Spec::M_WARPS * WARP_TILES + t;
                const float value = bias[min(16 * tile + Layout::row(Layout::lane_row_of_acc(i)), n - 1)];
                UNROLL for (int f = 0; f < Spec::WARP_M_FRAGMENTS; f++) warp_gemm.acc[t][f][i] = value;
            }
    }

    // Runs the mainloop after prefetch(), and returns whether this warp has results.
    // `activations` is Resident, or its copy_next(to) fetches one K tile.
    template <class Source>
    DEVICE bool run(Copier weights, Source activations, int k_tiles, int rows) {
        uint8_t* const first_stage = stage_at(0);
        uint8_t* const last_stage = stage_at(STAGES - 1);
        const CodebookView codebook = {
            reinterpret_cast<const uint32_t*>(codebook_memory()) + lane_index() % CODEBOOK_COPIES, CODEBOOK_COPIES};
        auto copy_activations = [&](uint8_t* stage) {
            if constexpr (!IS_RESIDENT) activations.copy_next(stage + WEIGHT_BYTES);
        };
        // The last stage gets its weights here too, to keep memory busy while the first activations arrive.
        _Pragma("unroll 1") for (int k_tile = 0; k_tile < STAGES; k_tile++) {
            if (k_tile < min(k_tiles, PREFETCH_DEPTH)) copy_activations(stage_at(k_tile));
            if (k_tile >= prefetched && k_tile < k_tiles) weights.copy_next(stage_at(k_tile));
            if (k_tile < PREFETCH_DEPTH) async_commit_group();
        }

        warp_tile = warp_index() / Spec::M_WARPS * WARP_TILES;
        warp_m = warp_index() % Spec::M_WARPS * WARP_M;
        bool has_work = warp_tile < tiles && warp_m < rows;
        uint8_t *stage = first_stage, *free_stage = last_stage;
        auto refill = [&](int k_tile, uint8_t* into) {
            if (k_tile < k_tiles) {
                if (k_tile >= STAGES) weights.copy_next(into);
                copy_activations(into);
            }
            async_commit_group();
        };
        _Pragma("unroll 1") for (int k_tile = 0; k_tile < k_tiles; k_tile++) {
            async_wait_group<PREFETCH_DEPTH - 1>();
            __syncthreads();  // this K tile has arrived, and every warp is done with the previous one
            if constexpr (!REFILLS_AT_ONCE) refill(k_tile + PREFETCH_DEPTH, free_stage);
            const uint8_t* tokens = stage + WEIGHT_BYTES + warp_m * TOKEN_STRIDE;
            if constexpr (IS_RESIDENT) tokens = activations.k_tile(k_tile);
            if (has_work) warp_gemm.accumulate(stage + warp_tile * Weights::BYTES, codebook, tokens);
            if constexpr (REFILLS_AT_ONCE) {
                __syncthreads();
                refill(k_tile + STAGES, stage);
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
