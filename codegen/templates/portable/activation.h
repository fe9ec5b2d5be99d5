// out = function(x)
#pragma once
#include "portable/elementwise.h"

namespace portable {

template <class Spec>
struct Activation : Elementwise<Activation<Spec>, Spec> {
    template <class ThreadGroup, class Operands>
    static GROUP_FUNCTION float element(const ThreadGroup& group, const Operands& operands, int token, int column) {
        using Function = typename Spec::Function;
        static_assert(Function::SILU || Function::GELU_TANH || Function::SIGMOID || Function::SOFTPLUS ||
                      Function::SQUARED_RELU || Function::GELU);
        float x = operands.x.at(group, token, column);
        if (Function::SILU) return x * logistic(x);
        if (Function::GELU_TANH) return x * logistic(1.5957691216f * (x + 0.044715f * x * x * x));
        if (Function::GELU) return x * (0.5f + 0.5f * erff(0.7071067812f * x));
        if (Function::SQUARED_RELU) return x > 0 ? x * x : 0;
        if (Function::SIGMOID) return logistic(x);
        return maximum(x, 0.f) + logf(1 + expf(-fabsf(x)));
    }
};

}  // namespace portable
