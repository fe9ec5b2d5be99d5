// SwiGLU or GeGLU: out = activation(gate) * up, quantized for the down projection.
// With Spec::SQUARED_RELU there is no gate, and out = relu(up)^2.
//
// Layout: a token's x is GROUPS copies of [gate | up], one for each routed expert, or one in a dense MLP.
// If `up` is an operand of its own, x holds only the gate.
// Each group of the output is padded to whole segments.
// Work: see segment_op.h.
#pragma once
#include "gpu/tiles/segment_op.h"

template <class Spec>
struct SwigluSegment {
    static constexpr int WIDTH = Spec::WIDTH;
    static constexpr int GROUP_SEGMENTS = ceil_div(WIDTH, SEGMENT), COUNT = Spec::GROUPS * GROUP_SEGMENTS;
    static constexpr int INPUTS = Spec::SQUARED_RELU ? 1 : 2;
    int token, group, column;

    // For an epilogue, in a dense MLP: the segment that reads a column of x, and how many columns a segment reads.
    static DEVICE int reader_of(int column) { return column % WIDTH / SEGMENT; }
    static DEVICE int columns_read(int segment) { return INPUTS * min(SEGMENT, WIDTH - segment * SEGMENT); }

    static DEVICE float activate(float gate, float up) {
        using Clamp = typename Spec::Clamp;
        if (Spec::SQUARED_RELU) return fmaxf(up, 0.f) * up;
        if (Clamp::LIMIT == 0) return (Spec::GELU ? gelu(gate) : silu(gate)) * up;
        gate = fminf(gate, Clamp::LIMIT);
        return gate * sigmoid(gate * Clamp::ALPHA) * (fmaxf(fminf(up, Clamp::LIMIT), -Clamp::LIMIT) + Clamp::UP_OFFSET);
    }

    DEVICE void prefetch(const Pass&, const typename Spec::Operands&, int of_token, int segment) {
        token = of_token;
        group = segment / GROUP_SEGMENTS;
        column = segment % GROUP_SEGMENTS * SEGMENT + 8 * lane_index();
    }

    DEVICE Float8 compute(const Pass& pass, const typename Spec::Operands& operands) const {
        Float8 out = {};
        if (!is_within<WIDTH>(column)) return out;
        Float8 gate = operands.x.template load<8>(pass, token, INPUTS * group * WIDTH + column);
        Float8 up;
        if constexpr (Spec::Up::STRIDE > 0) up = operands.up.template load<8>(pass, token, column);
        else up = operands.x.template load<8>(pass, token, (INPUTS * (group + 1) - 1) * WIDTH + column);
        UNROLL for (int i = 0; i < 8; i++) out[i] = activate(gate[i], up[i]);
        if constexpr (Spec::WRITES_FP32)
            out.store(operands.out_fp32 + size_t(token * Spec::GROUPS + group) * WIDTH + column);
        return out;
    }
};

template <class Spec>
using Swiglu = SegmentOp<Spec, SwigluSegment<Spec>>;
