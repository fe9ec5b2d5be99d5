// The last op of a linear attention layer, quantized for the output projection. In DeltaNet it is
// RMSNorm(head) * silu(z). In Mamba-2 it is RMSNorm(group * silu(z)), over the heads of a group.
//
// Work: a warp takes one segment (segment_op.h), and each norm is a reduction within the warp. A norm that is wider
// than a segment is repeated by every warp that has a part of it, which is cheaper than a barrier between them.
#pragma once
#include "gpu/tiles/delta.h"
#include "gpu/tiles/segment_op.h"

template <class Spec>
struct GatedRmsNormSegment {
    using Shape = typename Spec::Shape;
    using Layer = LinearAttention<Shape>;
    using Operands = typename Spec::Operands;
    static constexpr int SIZE = Layer::NORM_SIZE, WIDTH = Layer::VALUE_SIZE, COUNT = ceil_div(WIDTH, SEGMENT);
    int token, column;
    Float8 norm;

    // For an epilogue: the segment that reads a column of the heads, and how many columns a segment reads.
    static DEVICE int reader_of(int column) {
        static_assert(SIZE <= SEGMENT);
        return column / SEGMENT;
    }
    static DEVICE int columns_read(int segment) { return min(SEGMENT, WIDTH - segment * SEGMENT); }

    DEVICE void prefetch(const Pass&, const Operands& operands, int of_token, int segment) {
        token = of_token;
        column = segment * SEGMENT + 8 * lane_index();
        // DeltaNet's heads share their weights.
        norm = Float8::load(operands.norm + (Shape::IS_MAMBA ? min(column, WIDTH - 8) : 8 * lane_index() % SIZE));
    }

    DEVICE Float8 compute(const Pass& pass, const Operands& operands) const {
        Inputs own = is_within<WIDTH>(column) ? load(pass, operands, column) : Inputs{};
        Float8 values = own.norm_input();
        float squares = sum_of_squares(values);
        if constexpr (SIZE <= SEGMENT) squares = warp_sum<SIZE / 8>(squares);
        else squares = wide_sum(pass, operands, squares);
        const float scale = rsqrtf(fmaf(squares, 1.f / SIZE, Spec::EPS));
        UNROLL for (int i = 0; i < 8; i++) values[i] *= scale * norm[i] * (Shape::IS_MAMBA ? 1.f : silu(own.z[i]));
        if (Spec::WRITES_FP32 && column < WIDTH) values.store(operands.out_fp32 + size_t(token) * WIDTH + column);
        return values;
    }

private:
    struct Inputs {
        Float8 heads, z;

        // Returns what the norm is applied to.
        DEVICE Float8 norm_input() const {
            Float8 values = heads;
            UNROLL for (int i = 0; Shape::IS_MAMBA && i < 8; i++) values[i] *= silu(z[i]);
            return values;
        }
    };

    DEVICE Inputs load(const Pass& pass, const Operands& operands, int at) const {
        return {Float8::load(operands.heads + token * WIDTH + at),
                operands.x.template load<8>(pass, token, Layer::z_column(at))};
    }

    static DEVICE float sum_of_squares(const Float8& values) {
        float squares = 0;
        UNROLL for (int i = 0; i < 8; i++) squares = fmaf(values[i], values[i], squares);
        return squares;
    }

    // Returns the sum of squares of this lane's group. A segment may straddle two groups, unless they are aligned.
    DEVICE float wide_sum(const Pass& pass, const Operands& operands, float own_squares) const {
        constexpr bool IS_ALIGNED = SIZE % SEGMENT == 0;
        const int segment_start = column - 8 * lane_index();
        const int start = segment_start / SIZE * SIZE, boundary = start + SIZE;
        const int end = segment_start + SEGMENT > boundary ? min(boundary + SIZE, WIDTH) : boundary;
        float sums[2] = {};
        auto add = [&](int at, float squares) {
            sums[0] += at < boundary ? squares : 0.f;
            sums[1] += at < boundary ? 0.f : squares;
        };
        add(column, own_squares);
        UNROLL for (int offset = 0; offset < (IS_ALIGNED ? 1 : 2) * SIZE - SEGMENT; offset += SEGMENT) {
            int at = start + offset + 8 * lane_index();
            at += at >= segment_start ? SEGMENT : 0;
            if (IS_ALIGNED || at < end) add(at, sum_of_squares(load(pass, operands, at).norm_input()));
        }
        if constexpr (IS_ALIGNED) return warp_sum(sums[0]);
        const float first = warp_sum(sums[0]), second = warp_sum(sums[1]);
        return column < boundary ? first : second;
    }
};

template <class Spec>
using GatedRmsNorm = SegmentOp<Spec, GatedRmsNormSegment<Spec>>;
