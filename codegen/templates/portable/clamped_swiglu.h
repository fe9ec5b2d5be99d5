// SwiGLU with clamped inputs, for a gate and an up that do not lie side by side as the tuned kernels need them.
#pragma once
#include "portable/elementwise.h"

namespace portable {

template <class Spec>
struct ClampedSwiglu : Elementwise<ClampedSwiglu<Spec>, Spec> {
    template <class ThreadGroup, class Operands>
    static GROUP_FUNCTION float element(const ThreadGroup& group, const Operands& operands, int token, int column) {
        using Clamp = typename Spec::Clamp;
        float gate = fminf(operands.gate.at(group, token, column), Clamp::LIMIT);
        float up = fmaxf(fminf(operands.up.at(group, token, column), Clamp::LIMIT), -Clamp::LIMIT);
        return gate * logistic(Clamp::ALPHA * gate) * (up + Clamp::UP_OFFSET);
    }
};

}  // namespace portable
