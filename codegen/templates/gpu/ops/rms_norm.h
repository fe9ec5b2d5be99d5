// Fused residual add + RMSNorm + activation quantization, so the residual stream is read once between two GEMMs:
//
//     residual = (x + sublayer * SUBLAYER_SCALE) * scale    with POST_NORM, the sublayer has its own RMSNorm first
//     out      = RMSNorm(residual) * weight                 without NORMALIZES, the residual itself
//
// Layout: `residual` is [token][WIDTH] fp32. Split-K partials are summed as they are loaded.
// With GATHERS_OUTPUTS (before the LM head), row i of the result is the batch's i-th output.
// Work: a block takes one token, and its warps take turns at the segments.
#pragma once
#include "gpu/tiles/split_k.h"
#include "gpu/tiles/token_norm.h"

template <class Spec>
struct RmsNorm {
    static constexpr int SEGMENTS = ceil_div(Spec::WIDTH, SEGMENT);
    static constexpr int ITERATIONS = ceil_div(SEGMENTS, Spec::WARPS);
    static constexpr int THREADS = 32 * Spec::WARPS;
    static constexpr int SHARED_BYTES = 8 * SEGMENTS;

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) { return row_count<Spec>(bound); }

    static DEVICE int segment(int it) { return it * Spec::WARPS + warp_index(); }
    static DEVICE int column(int it) { return segment(it) * SEGMENT + 8 * lane_index(); }

    // x = RMSNorm(x) * weight, by the whole block. Each call has its own `buffer` of shared memory, to save a barrier.
    static DEVICE void normalize(Float8 (&x)[ITERATIONS], const Float8 (&weight)[ITERATIONS], float eps, int buffer) {
        float* squares = reinterpret_cast<float*>(shared_memory()) + buffer * SEGMENTS;
        normalize_segments<Spec::WIDTH, Spec::WARPS>(x, weight, eps, squares);
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        auto store = [&](int segment, const Float8& values) { operands.out.store(pass, item, segment, values); };
        compute(pass, operands, item, item < items(pass.counts()), true, wait, store);
    }

    // As a prologue (gpu/fused/prologue.h). The norm needs the whole token, so every segment is emitted.
    template <int, class Wait, class Emit>
    static DEVICE void produce(const Pass& pass, const Operands& operands, int, int, bool writes, Wait wait,
                               Emit emit) {
        compute(pass, operands, 0, true, writes, wait, emit);
    }

    // Calls emit(segment, values) for each segment of the result. With `writes`, it stores the results in fp32.
    template <class Wait, class Emit>
    static DEVICE void compute(const Pass& pass, const Operands& operands, int item, bool has_work, bool writes,
                               Wait wait, Emit emit) {
        int token = Spec::GATHERS_OUTPUTS && has_work ? pass.outputs[item] : item;
        Float8 weight[ITERATIONS] = {};
        Float8 post_norm_weight[ITERATIONS] = {};
        Float8 x[ITERATIONS];
        Float8 sublayer[ITERATIONS] = {};
        UNROLL for (int it = 0; it < ITERATIONS; it++) {
            if (Spec::NORMALIZES && column(it) < Spec::WIDTH) weight[it] = Float8::load(operands.weight + column(it));
            if (Spec::POST_NORM && column(it) < Spec::WIDTH)
                post_norm_weight[it] = Float8::load(operands.post_norm_weight + column(it));
        }
        float scale = Spec::SCALED ? *operands.scale : 1.f;
        wait();
        if (!has_work) return;

        UNROLL for (int it = 0; it < ITERATIONS; it++) {
            // Lanes beyond the width load too, so that no branch keeps the loads from being in flight together.
            int clamped = min(column(it), Spec::WIDTH - 8);
            x[it] = operands.x.template load<8>(pass, token, Spec::Source::OFFSET + clamped);
            if constexpr (Spec::Sublayer::STRIDE > 0)
                sublayer[it] = operands.sublayer.template load<8>(pass, token, clamped);
            if constexpr (Spec::POST_NORM) {
                UNROLL for (int i = 0; i < 8; i++) sublayer[it][i] = column(it) < Spec::WIDTH ? sublayer[it][i] : 0.f;
            }
        }
        if constexpr (Spec::POST_NORM) normalize(sublayer, post_norm_weight, Spec::POST_NORM_EPS, 1);
        UNROLL for (int it = 0; it < ITERATIONS; it++) {
            UNROLL for (int i = 0; i < 8; i++)
                x[it][i] =
                    column(it) < Spec::WIDTH ? fmaf(sublayer[it][i], Spec::SUBLAYER_SCALE, x[it][i]) * scale : 0.f;
            if (Spec::WRITES_RESIDUAL && writes && column(it) < Spec::WIDTH)
                x[it].store(operands.residual + item * Spec::WIDTH + column(it));
        }

        if constexpr (Spec::NORMALIZES) normalize(x, weight, Spec::EPS, 0);
        UNROLL for (int it = 0; it < ITERATIONS; it++) {
            if (Spec::WRITES_FP32 && writes && column(it) < Spec::WIDTH)
                x[it].store(operands.out_fp32 + item * Spec::WIDTH + column(it));
            if (segment(it) < SEGMENTS) emit(segment(it), x[it]);
        }
    }
};
