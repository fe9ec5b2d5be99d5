// SwiGLU or GeGLU. The tokens of x lie STRIDE apart, and each starts with GROUPS copies of [gate | up].
// With Spec::SQUARED_RELU there is no gate, and out = relu(up)^2.
// With an UP_STRIDE, `up` is an operand of its own, and x holds only the gate.
#pragma once
#include "cpu/pass.h"
#include "cpu/tiles.h"

template <class Spec>
struct Swiglu : Spec::Operands {
    static constexpr int WIDTH = Spec::WIDTH, INPUTS = Spec::SQUARED_RELU ? 1 : 2;
    const Pass& pass;

    static LUCE_INLINE Floats activate(Floats gate, Floats up) {
        using Clamp = typename Spec::Clamp;
        if constexpr (Spec::SQUARED_RELU) return max(up, Floats{}) * up;
        if constexpr (Clamp::LIMIT == 0) return (Spec::GELU ? gelu(gate) : silu(gate)) * up;
        const Floats limit = splat(Clamp::LIMIT);
        gate = min(gate, limit);
        return gate * sigmoid(gate * Clamp::ALPHA) * (max(min(up, limit), -limit) + Clamp::UP_OFFSET);
    }

    void run() const {
        pass.for_each_token(Spec::STRIDE, [&](size_t token) {
            for (int group = 0; group < Spec::GROUPS; group++) {
                const float* gate = this->x + token * Spec::STRIDE + group * INPUTS * WIDTH;
                const float* up = Spec::UP_STRIDE ? this->up + token * Spec::UP_STRIDE : gate + (INPUTS - 1) * WIDTH;
                float* out = this->out + (token * Spec::GROUPS + group) * WIDTH;
                for (int i = 0; i < WIDTH; i += LANES)
                    store(out + i, activate(load<Floats>(gate + i), load<Floats>(up + i)));
            }
        });
    }
};
