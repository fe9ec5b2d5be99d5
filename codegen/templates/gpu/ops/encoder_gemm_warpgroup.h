// A vision encoder's fp16 GEMM on Hopper: a multistage cp.async mainloop with wgmma, whose A operand is in registers.
//
// While one K tile's wgmmas run, the block passes its barrier, starts a later tile's copies, and loads the next
// tile's weights. The epilogue is that of encoder_gemm.h.
//
// Layout: a token's row of a stage is 128 bytes, with wgmma's 128-byte swizzle.
// Work: a warpgroup takes 64 of the block's outputs, and all of its tokens.
#pragma once
#include "gpu/matrix/core_matrices.h"
#include "gpu/tiles/encoder_gemm.h"

template <class Spec>
struct EncoderGemmWarpgroup {
    struct SwizzledRows {
        static constexpr int STRIDE = SLICE_K;
        static DEVICE int offset(int row, int byte) { return swizzled(row, byte); }
    };

    using Block = EncoderGemmBlock<Spec, SwizzledRows>;
    using Operands = typename Spec::Operands;
    using Accumulators = float[Spec::BLOCK_M / 8][4];
    static constexpr int THREADS = Block::THREADS, SHARED_BYTES = Spec::STAGES * Block::STAGE_BYTES;
    static constexpr int STEPS = Block::STEPS;
    static_assert(2 * Spec::BLOCK_K == SwizzledRows::STRIDE && Spec::BLOCK_N == 16 * Spec::WARPS);

    static LUCE_INLINE int items(const Counts& bound) { return Block::items(bound); }

    // Waits for a K tile and loads this warp's weights. Every warp has finished the wgmmas of the tile before the last
    // when it reaches the barrier, so that tile's stage is refilled.
    static DEVICE void acquire(const Block& block, int k_tile, FragmentA (&a)[STEPS]) {
        async_wait_group<Spec::STAGES - 3>();
        warpgroup::publish_shared_memory();
        __syncthreads();
        UNROLL for (int step = 0; step < STEPS; step++) a[step] = Block::weights(k_tile, warp_index(), step);
        block.fetch(k_tile + Spec::STAGES - 2);
    }

    // Multiplies a K tile whose weights are `a`, and meanwhile acquires the next. After the last, `next` is not used.
    static DEVICE void multiply(Accumulators& acc, const Block& block, int k_tile, FragmentA (&a)[STEPS],
                                FragmentA (&next)[STEPS]) {
        const uint64_t tokens = warpgroup::swizzled_descriptor(Block::tokens(k_tile));
        warpgroup::fence_accumulators(acc);
        warpgroup::arrive(a);
        UNROLL for (int step = 0; step < STEPS; step++)
            ptx::wgmma_f16(acc, a[step].data, warpgroup::advanced(tokens, 32 * step), true);
        ptx::wgmma_commit_group();
        acquire(block, k_tile + 1, next);
        warpgroup::finish(acc);
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        static_assert(Spec::STAGES >= 3);
        wait();
        const Block block(pass, operands, item);
        if (!block.has_work()) return;
        UNROLL for (int k_tile = 0; k_tile < Spec::STAGES - 2; k_tile++) block.fetch(k_tile);

        Accumulators acc = {};
        // Even and odd K tiles have registers of their own. If they shared them, ptxas would serialize the wgmmas.
        FragmentA even[STEPS], odd[STEPS];
        acquire(block, 0, even);
        _Pragma("unroll 1") for (int k_tile = 0; k_tile + 1 < Block::K_TILES; k_tile += 2) {
            multiply(acc, block, k_tile, even, odd);
            multiply(acc, block, k_tile + 1, odd, even);
        }
        if constexpr (Block::K_TILES % 2) multiply(acc, block, Block::K_TILES - 1, even, odd);
        block.store(acc, warp_index(), 0);
    }
};
