// A vision encoder's FlashAttention (tiles/encoder_attention.h) on Hopper, with wgmma. Q and P are in registers.
//
// A warpgroup waits for each of its GEMMs. Four warpgroups share an SM, so one's softmax overlaps the others' wgmmas.
//
// Layout: a stage is core matrices, as [row / 8][dimension / 8], with the page's keys and then its values as rows.
// Q K^T reads the keys as they lie, and P V reads the values transposed.
#pragma once
#include "gpu/matrix/core_matrices.h"
#include "gpu/tiles/encoder_attention.h"

template <class Spec>
struct WarpgroupAttentionMma {
    static_assert(Spec::WARPS % warpgroup::WARPS == 0);
    static constexpr int ROW_CHUNKS = EncoderCaches<Spec>::ROW / 8, OUT_FRAGMENTS = Spec::HEAD_DIM / 8;
    // The bytes of eight rows.
    static constexpr int GROUP_BYTES = ROW_CHUNKS * CORE_MATRIX_BYTES, STAGE_BYTES = 2 * PAGE_TOKENS / 8 * GROUP_BYTES;
    // A wgmma's A registers must not be loop-invariant. With a head of 64, CUDA 13.0's ptxas gave Q's registers to P
    // as well, so that every page after the first met the wrong queries.
    static constexpr bool RELOADS_QUERIES = true;
    using Scores = float[PAGE_TOKENS / 8][4];

    // Eight successive threads fill one core matrix, so their writes have no bank conflict.
    static DEVICE ChunkCopy chunk(unsigned index) {
        const unsigned row = index / (8 * ROW_CHUNKS) * 8 + index % 8;
        return {int(16 * (row * ROW_CHUNKS + index / 8 % ROW_CHUNKS)), int(16 * index)};
    }

    static DEVICE void publish() { warpgroup::publish_shared_memory(); }

    template <int K_STEPS>
    static DEVICE void score(Scores& scores, FragmentA (&q)[K_STEPS], const uint8_t* stage) {
        const uint64_t keys = warpgroup::descriptor(stage, CORE_MATRIX_BYTES, GROUP_BYTES);
        warpgroup::arrive(q);
        UNROLL for (int k_step = 0; k_step < K_STEPS; k_step++)
            ptx::wgmma_f16(scores, q[k_step].data, warpgroup::advanced(keys, 2 * k_step * CORE_MATRIX_BYTES),
                           k_step > 0);
        ptx::wgmma_commit_group();
        warpgroup::finish(scores);
    }

    static DEVICE void accumulate(float (&out)[OUT_FRAGMENTS][4], const Scores& p, const uint8_t* stage) {
        constexpr int K_STEPS = PAGE_TOKENS / 16;
        const uint64_t values = warpgroup::descriptor(stage + STAGE_BYTES / 2, GROUP_BYTES, CORE_MATRIX_BYTES);
        FragmentA a[K_STEPS];
        UNROLL for (int k_step = 0; k_step < K_STEPS; k_step++) a[k_step] = accumulators_to_fragment_a(p, k_step);
        warpgroup::fence_accumulators(out);
        warpgroup::arrive(a);
        UNROLL for (int k_step = 0; k_step < K_STEPS; k_step++)
            ptx::wgmma_f16_transposed_b(out, a[k_step].data, warpgroup::advanced(values, 2 * k_step * GROUP_BYTES),
                                        true);
        ptx::wgmma_commit_group();
        warpgroup::finish(out);
    }
};

template <class Spec>
using EncoderAttentionWarpgroup = EncoderFlashAttention<Spec, WarpgroupAttentionMma<Spec>>;
