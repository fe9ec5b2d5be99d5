// The second kernel of a hyper-connection: the weighted sum of the streams, its RMSNorm, and its quantization for the
// next GEMM. The sum's weights come from `partials`, or with IS_LAGGED are the columns after the streams.
//
// Sinkhorn's iterations are a long dependent chain, and only the next update needs them. So blocks of their own compute
// the mixing weights, beside those that sum the streams.
//
// Layout: common/stream_mixing.h describes `partials`. `mixing` is [token][OUTPUTS].
// Work: in a mixing block, each of the first MIXING_WARPS warps takes one token. Any other block takes one token, and
// its warps take turns at the segments. The lanes of a warp reduce the split-K partials.
#pragma once
#include "gpu/thread_group.h"
#include "gpu/tiles/token_norm.h"

#include "common/stream_mixing.h"

template <class Spec>
struct CollapseStreams {
    using Mixing = StreamMixing<Spec>;
    static constexpr int COUNT = Mixing::COUNT, SIZE = Mixing::SIZE, WARPS = Spec::WARPS, THREADS = 32 * WARPS;
    static constexpr int SEGMENTS = ceil_div(SIZE, SEGMENT), ITERATIONS = ceil_div(SEGMENTS, WARPS);
    static constexpr int SHARED_BYTES = 4 * SEGMENTS;
    // More warps than an SM has schedulers would slow each other's chains.
    static constexpr int MIXING_WARPS = WARPS < 4 ? WARPS : 4;

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int mixing_items(const Counts& bound) {
        return Spec::WRITES_MIXING ? ceil_div(row_count<Spec>(bound), MIXING_WARPS) : 0;
    }
    static LUCE_INLINE int items(const Counts& bound) { return mixing_items(bound) + row_count<Spec>(bound); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        const int token = item - mixing_items(pass.bound);
        if constexpr (Spec::WRITES_MIXING) {
            if (token < 0) return mix(pass, operands, item * MIXING_WARPS + warp_index(), wait);
        }
        collapse(pass, operands, token, wait);
    }

private:
    static DEVICE int segment(int it) { return it * WARPS + warp_index(); }
    static DEVICE int column(int it) { return segment(it) * SEGMENT + 8 * lane_index(); }

    struct FastMath {
        static DEVICE float sigmoid(float x) { return ::sigmoid(x); }
        static DEVICE float exp(float x) { return __expf(x); }
        static DEVICE float reciprocal(float x) { return __fdividef(1.f, x); }
    };

    // The bias and the scales, which are loaded before wait().
    template <int OUTPUTS>
    struct Affine {
        float bias[OUTPUTS], scales[OUTPUTS > COUNT ? 3 : 1];

        DEVICE void load(const Operands& operands) {
            UNROLL for (int i = 0; i < OUTPUTS; i++) bias[i] = operands.bias[i];
            UNROLL for (int i = 0; i < (OUTPUTS > COUNT ? 3 : 1); i++) scales[i] = operands.scales[i];
        }
    };

    // Returns the sum of the squares and the first OUTPUTS dot products.
    template <int OUTPUTS>
    static DEVICE Pack<float, 1 + OUTPUTS> reduce_partials(const Operands& operands, int token) {
        Pack<float, 1 + OUTPUTS> acc = {};
        UNROLL for (int first = 0; first < Mixing::SPLITS; first += 32) {
            const int split = min(first + lane_index(), Mixing::SPLITS - 1);
            const float* from = operands.partials + (size_t(token) * Mixing::SPLITS + split) * Mixing::PARTIAL_STRIDE;
            const auto own = Pack<float, round_up(1 + OUTPUTS, 4)>::load(from);
            UNROLL for (int i = 0; i <= OUTPUTS; i++) acc[i] += split == first + lane_index() ? own[i] : 0.f;
        }
        UNROLL for (int i = 0; i <= OUTPUTS; i++) acc[i] = warp_sum(acc[i]);
        return acc;
    }

    template <class Wait>
    static DEVICE void mix(const Pass& pass, const Operands& operands, int token, Wait wait) {
        Affine<Spec::OUTPUTS> affine;
        affine.load(operands);
        const bool has_work = warp_index() < MIXING_WARPS && token < row_count<Spec>(pass.counts());
        wait();
        if (!has_work) return;
        Pack<float, Spec::OUTPUTS> weights;
        Mixing::compute(affine, reduce_partials<Spec::OUTPUTS>(operands, token).data, weights.data, FastMath{});
        if (lane_index() == 0) weights.store(operands.mixing + token * Spec::OUTPUTS);
    }

    template <class Wait>
    static DEVICE void collapse(const Pass& pass, const Operands& operands, int token, Wait wait) {
        [[maybe_unused]] Affine<COUNT> affine;
        if constexpr (!Spec::IS_LAGGED) affine.load(operands);
        Float8 norm[ITERATIONS] = {};
        UNROLL for (int it = 0; it < ITERATIONS; it++)
            if (Spec::HAS_NORM && column(it) < SIZE) norm[it] = Float8::load(operands.norm + column(it));
        const bool has_work = token < row_count<Spec>(pass.counts());
        wait();
        if (!has_work) return;

        Float8 streams[ITERATIONS][COUNT];
        UNROLL for (int it = 0; it < ITERATIONS; it++)
            UNROLL for (int s = 0; s < COUNT; s++)
                streams[it][s] =
                    operands.x.partials.template load<8>(pass, token, s * SIZE + min(column(it), SIZE - 8));
        float pre[COUNT];
        if constexpr (Spec::IS_LAGGED) {
            UNROLL for (int s = 0; s < COUNT; s++)
                pre[s] = operands.x.partials.template load<1>(pass, token, COUNT * SIZE + s)[0];
        } else {
            const auto acc = reduce_partials<COUNT>(operands, token);
            UNROLL for (int s = 0; s < COUNT; s++) pre[s] = Mixing::pre(affine, acc.data, s, FastMath{});
        }
        Float8 x[ITERATIONS] = {};
        UNROLL for (int it = 0; it < ITERATIONS; it++)
            UNROLL for (int s = 0; s < COUNT; s++)
                UNROLL for (int i = 0; i < 8; i++)
                    x[it][i] = fmaf(streams[it][s][i], column(it) < SIZE ? pre[s] : 0.f, x[it][i]);

        if constexpr (Spec::HAS_NORM)
            normalize_segments<SIZE, WARPS>(x, norm, Spec::NORM_EPS, reinterpret_cast<float*>(shared_memory()));
        UNROLL for (int it = 0; it < ITERATIONS; it++) {
            if (Spec::WRITES_FP32 && column(it) < SIZE)
                x[it].store(operands.out_fp32 + size_t(token) * SIZE + column(it));
            if (segment(it) < SEGMENTS) operands.out.store(pass, token, segment(it), x[it]);
        }
    }
};
