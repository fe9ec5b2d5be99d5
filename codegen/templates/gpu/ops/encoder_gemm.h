// A vision encoder's fp16 GEMM on any matrix layer: CUTLASS's multistage cp.async mainloop, with fp32 accumulators.
//
// An encoder's GEMMs are all compute-bound, so this kernel has no split-K and no quantized types.
// Its epilogue applies the bias, the activation, and a residual add or a gate (tiles/encoder_gemm.h).
//
// Layout: a stage pads each token's row by 16 bytes, which avoids bank conflicts.
// Work: a warp takes 64 of the block's outputs by 32 of its tokens.
#pragma once
#include "gpu/tiles/encoder_gemm.h"

template <class Spec>
struct EncoderGemm {
    struct PaddedRows {
        static constexpr int STRIDE = 2 * Spec::BLOCK_K + 16;
        static DEVICE int offset(int row, int byte) { return row * STRIDE + byte; }
    };

    using Block = EncoderGemmBlock<Spec, PaddedRows>;
    using Operands = typename Spec::Operands;
    static constexpr int THREADS = Block::THREADS, SHARED_BYTES = Spec::STAGES * Block::STAGE_BYTES;
    static constexpr int WARP_TILES = 4, WARP_M = 32, FRAGMENTS = WARP_M / Layout::COLUMNS;
    static constexpr int M_WARPS = Spec::BLOCK_M / WARP_M;
    static_assert(Spec::WARPS == M_WARPS * Spec::BLOCK_N / (16 * WARP_TILES));

    static LUCE_INLINE int items(const Counts& bound) { return Block::items(bound); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        wait();
        const Block block(pass, operands, item);
        if (!block.has_work()) return;
        const int first_tile = warp_index() / M_WARPS * WARP_TILES, first_row = warp_index() % M_WARPS * WARP_M;
        UNROLL for (int k_tile = 0; k_tile < Spec::STAGES - 1; k_tile++) block.fetch(k_tile);

        float acc[WARP_TILES][FRAGMENTS][Layout::ACC_SIZE] = {};
        _Pragma("unroll 1") for (int k_tile = 0; k_tile < Block::K_TILES; k_tile++) {
            async_wait_group<Spec::STAGES - 2>();
            __syncthreads();  // this K tile has arrived, and every warp is done with the previous one
            block.fetch(k_tile + Spec::STAGES - 1);
            UNROLL for (int step = 0; step < Block::STEPS; step++) {
                FragmentB b[FRAGMENTS][1];
                UNROLL for (int f = 0; f < FRAGMENTS; f++) {
                    const int offset = PaddedRows::offset(first_row + f * Layout::COLUMNS, 32 * step);
                    load_fragments_b(b[f], Block::tokens(k_tile) + offset, PaddedRows::STRIDE);
                }
                UNROLL for (int t = 0; t < WARP_TILES; t++) {
                    const FragmentA a = Block::weights(k_tile, first_tile + t, step);
                    UNROLL for (int f = 0; f < FRAGMENTS; f++) mma_fp16(acc[t][f], a, b[f][0]);
                }
            }
        }
        UNROLL for (int t = 0; t < WARP_TILES; t++) block.store(acc[t], first_tile + t, first_row);
    }
};
