// Fused residual add + RMSNorm. Each operand but x and `out` may be null:
//
//     residual = (x + RMSNorm(sublayer) * post_norm_weight * SUBLAYER_SCALE) * scale
//     out      = RMSNorm(residual) * weight, or with no weight the residual itself
//
// `residual` may be x itself. With GATHERS_OUTPUTS, row i of the result is the batch's i-th output.
#pragma once
#include "cpu/pass.h"
#include "cpu/tiles.h"

template <class Spec>
struct RmsNorm : Spec::Operands {
    static constexpr int WIDTH = Spec::WIDTH;
    const Pass& pass;

    void run() const {
        pass.for_each_token(WIDTH, [&](size_t token) {
            size_t row = Spec::GATHERS_OUTPUTS ? pass.batch.outputs[token] : token;
            size_t from = row * Spec::Source::STRIDE + Spec::Source::OFFSET;
            float* result = this->out + token * WIDTH;
            const float* sum = this->sublayer ? add(from, result) : this->x + from;
            if (this->weight) rms_norm<WIDTH>(sum, this->weight, Spec::EPS, result);
        });
    }

    // Returns the residual, which lies in `spare` if no later op reads it.
    const float* add(size_t from, float* spare) const {
        const float* added = this->sublayer + from;
        if (this->post_norm_weight) {
            rms_norm<WIDTH>(added, this->post_norm_weight, Spec::POST_NORM_EPS, spare);
            added = spare;
        }
        const float* x = this->x + from;
        float* sum = this->residual ? this->residual + from : spare;
        float scale = this->scale ? *this->scale : 1.f;
        for (int i = 0; i < WIDTH; i += LANES)
            store(sum + i, (load<Floats>(x + i) + load<Floats>(added + i) * Spec::SUBLAYER_SCALE) * scale);
        return sum;
    }
};
