// The last op of a Gated DeltaNet layer: out = RMSNorm(head) * silu(z), quantized for the output projection.
// A warp takes one segment (segment_op.h). That holds whole heads, so each norm is a reduction within the warp.
#pragma once
#include "gpu/tiles/delta.h"
#include "gpu/tiles/segment_op.h"

template <class Spec>
struct GatedRmsNormSegment {
    using Shape = typename Spec::Shape;
    static constexpr int DIM = Shape::HEAD_DIM;
    static constexpr int WIDTH = Shape::VALUE_HEADS * DIM, COUNT = ceil_div(WIDTH, SEGMENT);
    int token, column;
    Float8 norm;

    // For an epilogue: the segment that reads a column of the heads, and how many columns a segment reads.
    static DEVICE int reader_of(int column) { return column / SEGMENT; }
    static DEVICE int columns_read(int segment) { return min(SEGMENT, WIDTH - segment * SEGMENT); }

    DEVICE void prefetch(const Pass&, const typename Spec::Operands& operands, int of_token, int segment) {
        token = of_token;
        column = segment * SEGMENT + 8 * lane_index();
        norm = Float8::load(operands.norm + 8 * lane_index() % DIM);
    }

    DEVICE Float8 compute(const Pass& pass, const typename Spec::Operands& operands) const {
        Float8 values = {};
        Float8 z = {};
        if (is_within<WIDTH>(column)) {
            values = Float8::load(operands.heads + token * WIDTH + column);
            z = operands.x.template load<8>(pass, token, DeltaInputs<Shape>::CHANNELS + column);
        }
        float squares = 0;
        UNROLL for (int i = 0; i < 8; i++) squares = fmaf(values[i], values[i], squares);
        float scale = rsqrtf(fmaf(warp_sum<DIM / 8>(squares), 1.f / DIM, Spec::EPS));
        UNROLL for (int i = 0; i < 8; i++) values[i] *= scale * norm[i] * silu(z[i]);
        if (Spec::WRITES_FP32 && column < WIDTH) values.store(operands.out_fp32 + size_t(token) * WIDTH + column);
        return values;
    }
};

template <class Spec>
using GatedRmsNorm = SegmentOp<Spec, GatedRmsNormSegment<Spec>>;
