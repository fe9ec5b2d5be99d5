// A vision encoder's FlashAttention (tiles/encoder_attention.h) on any matrix layer, with warp-level MMAs.
//
// Layout: a stage has the page's keys and then its values, in rows that are padded to avoid bank conflicts.
#pragma once
#include "gpu/tiles/encoder_attention.h"

template <class Spec>
struct WarpAttentionMma {
    static constexpr int ROW_CHUNKS = EncoderCaches<Spec>::ROW / 8;
    // The fragments of V are loaded in pairs. Columns beyond the head's may hold anything, and are never stored.
    static constexpr int OUT_DIM = round_up(Spec::HEAD_DIM, 2 * Layout::COLUMNS);
    static constexpr int OUT_FRAGMENTS = OUT_DIM / Layout::COLUMNS, KEY_FRAGMENTS = PAGE_TOKENS / Layout::COLUMNS;
    static constexpr int STRIDE = 2 * OUT_DIM + 16, STAGE_BYTES = 2 * PAGE_TOKENS * STRIDE;
    static constexpr bool RELOADS_QUERIES = false;
    using Scores = float[KEY_FRAGMENTS][Layout::ACC_SIZE];

    static DEVICE ChunkCopy chunk(unsigned index) {
        return {int(16 * index), int(index / ROW_CHUNKS * STRIDE + index % ROW_CHUNKS * 16)};
    }

    static DEVICE void publish() {}

    template <int K_STEPS>
    static DEVICE void score(Scores& scores, const FragmentA (&q)[K_STEPS], const uint8_t* stage) {
        UNROLL for (int k_step = 0; k_step < K_STEPS; k_step++)
            gemm_fp16(scores, q[k_step], stage + 32 * k_step, STRIDE);
    }

    static DEVICE void accumulate(float (&out)[OUT_FRAGMENTS][Layout::ACC_SIZE], const Scores& p,
                                  const uint8_t* stage) {
        UNROLL for (int k_step = 0; k_step < PAGE_TOKENS / 16; k_step++) {
            const uint8_t* values = stage + (PAGE_TOKENS + 16 * k_step) * STRIDE;
            gemm_fp16_transposed(out, accumulators_to_fragment_a(p, k_step), values, STRIDE);
        }
    }
};

template <class Spec>
using EncoderAttention = EncoderFlashAttention<Spec, WarpAttentionMma<Spec>>;
