// The second kernel of a hyper-connection: the mixing weights, the weighted sum of the streams, and its RMSNorm.
// With IS_LAGGED, the sum's weights are the columns after the streams. `mixing` and `norm` may be null.
#pragma once
#include "cpu/thread_group.h"
#include "cpu/vector.h"

#include "common/stream_mixing.h"

template <class Spec>
struct CollapseStreams : Spec::Operands {
    using Mixing = StreamMixing<Spec>;
    static constexpr int COUNT = Mixing::COUNT, SIZE = Mixing::SIZE;
    const Pass& pass;

    struct Math {
        static float sigmoid(float x) { return logistic(x); }
        static float exp(float x) { return expf(x); }
        static float reciprocal(float x) { return 1 / x; }
    };

    void run() const {
        pass.for_each_token(COUNT * SIZE, [&](size_t token) {
            float weights[Mixing::WIDTH];
            if constexpr (Spec::OUTPUTS > 0) mix(token, weights);
            const float* streams = this->x.values + token * Spec::X::STRIDE;
            if constexpr (Spec::IS_LAGGED) std::copy_n(streams + COUNT * SIZE, COUNT, weights);
            float* result = this->out_fp32 + token * SIZE;
            for (int column = 0; column < SIZE; column += LANES) {
                Floats sum = {};
                UNROLL for (int i = 0; i < COUNT; i++)
                    sum = mul_add(load<Floats>(streams + i * SIZE + column), splat(weights[i]), sum);
                store(result + column, sum);
            }
            if constexpr (Spec::HAS_NORM) rms_norm<SIZE>(result, this->norm, Spec::NORM_EPS, result);
        });
    }

    void mix(size_t token, float* weights) const {
        const float* partials = this->partials + token * Mixing::SPLITS * Mixing::PARTIAL_STRIDE;
        float acc[Mixing::PARTIAL_STRIDE] = {};
        for (int split = 0; split < Mixing::SPLITS; split++)
            for (int i = 0; i <= Spec::OUTPUTS; i++) acc[i] += partials[split * Mixing::PARTIAL_STRIDE + i];
        Mixing::compute(*this, acc, weights, Math{});
        if constexpr (Spec::WRITES_MIXING) std::copy_n(weights, Spec::OUTPUTS, this->mixing + token * Spec::OUTPUTS);
    }
};
