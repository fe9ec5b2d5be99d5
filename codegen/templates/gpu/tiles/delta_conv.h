// The arithmetic that precedes the delta rule, for KEY_DIM channels of one token.
// A lane has PER_LANE adjacent channels.
#pragma once
#include "gpu/tiles/delta.h"

template <class Spec>
struct HeadConv {
    using Shape = typename Spec::Shape;
    static constexpr int DIM = Shape::KEY_DIM, PER_LANE = DIM / 32, TAPS = Shape::CONV_KERNEL;
    using Values = Pack<float, PER_LANE>;

    Pack<float, PER_LANE * TAPS> weights;
    Values bias = {};

    DEVICE void load(const typename Spec::Operands& operands, int channel) {
        weights = decltype(weights)::load(operands.conv_weights + channel * TAPS);
        if constexpr (Shape::IS_MAMBA) bias = Values::load(operands.conv_bias + channel);
    }

    // Finds the node under each tap by following parent links. Node -1 is the last committed token.
    static DEVICE void find_taps(int (&nodes)[TAPS], const luce_token* tokens, int node, bool is_tree) {
        nodes[TAPS - 1] = node;
        UNROLL for (int tap = TAPS - 2; tap >= 0; tap--) {
            int child = nodes[tap + 1];
            nodes[tap] = is_tree && child > 0 ? tokens[child].parent : child - 1;
        }
    }

    // The causal depthwise conv1d, with SiLU.
    DEVICE Values convolve(const Values (&raw)[TAPS]) const {
        Values out;
        UNROLL for (int i = 0; i < PER_LANE; i++) {
            float sum = bias[i];
            UNROLL for (int tap = 0; tap < TAPS; tap++) sum = fmaf(weights[i * TAPS + tap], raw[tap][i], sum);
            out[i] = silu(sum);
        }
        return out;
    }

    // DeltaNet's L2 norm of a query or a key. The whole warp must call it.
    static DEVICE void normalize(Values& head, bool is_query) {
        float squares = 0;
        UNROLL for (int i = 0; i < PER_LANE; i++) squares = fmaf(head[i], head[i], squares);
        float scale = rsqrtf(warp_sum(squares) + Spec::EPS) * (is_query ? rsqrtf(float(DIM)) : 1.f);
        UNROLL for (int i = 0; i < PER_LANE; i++) head[i] *= scale;
    }
};

// The weights from which one value head computes its gates.
template <class Shape>
struct GateWeights {
    float decay, dt_bias, skip;

    template <class Operands>
    DEVICE GateWeights(const Operands& operands, int head)
        : decay(operands.decay[head]),
          dt_bias(operands.dt_bias[head]),
          skip(Shape::IS_MAMBA ? operands.skip[head] : 0.f) {}

    DEVICE Gates gates(float beta, float alpha) const {
        const float step = softplus(alpha + dt_bias);
        // The clamp changes no result, since exp(-80) erases the state anyway.
        // A lower value would cost the chunked form's cumulative sum its precision.
        const float log_decay = fmaxf(decay * step, -80.f);
        return {expf(log_decay), Shape::IS_MAMBA ? step : sigmoid(beta), log_decay, skip};
    }
};
