// Quantizes [token][GROUPS][WIDTH] fp32 activations for the next GEMM, when their producer has not done so.
// Each group is padded to whole segments (activations.h), which segment_op.h divides among the warps.
#pragma once
#include "gpu/tiles/segment_op.h"

template <class Spec>
struct QuantizeSegment {
    static constexpr int GROUP_SEGMENTS = ceil_div(Spec::WIDTH, SEGMENT), COUNT = Spec::GROUPS * GROUP_SEGMENTS;
    int token, group, column;

    DEVICE void prefetch(const Pass&, const typename Spec::Operands&, int of_token, int segment) {
        token = of_token;
        group = segment / GROUP_SEGMENTS;
        column = segment % GROUP_SEGMENTS * SEGMENT + 8 * lane_index();
    }

    DEVICE Float8 compute(const Pass& pass, const typename Spec::Operands& operands) const {
        if (!is_within<Spec::WIDTH>(column)) return {};
        const int first = buffer_column<typename Spec::Source>(group * Spec::WIDTH);
        return operands.x.template load<8>(pass, token, first + column);
    }
};

template <class Spec>
using Quantize = SegmentOp<Spec, QuantizeSegment<Spec>>;
