// LayerNorm. The variance takes a second pass over the centred values, so a large mean costs no precision.
// A thread group takes one token.
#pragma once
#include "common/work.h"

namespace portable {

template <class Spec>
struct LayerNorm {
    using Operands = typename Spec::Operands;
    struct Shared {};

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int token) {
        auto x = [&](int i) { return operands.x.at(group, token, i); };
        float sum = 0;
        group.for_each_summand(Spec::WIDTH, [&](int i) { sum += x(i); });
        float mean = group.reduce_sum(sum) / Spec::WIDTH;
        float squares = 0;
        group.for_each_summand(Spec::WIDTH, [&](int i) { squares += (x(i) - mean) * (x(i) - mean); });
        float scale = 1 / sqrtf(group.reduce_sum(squares) / Spec::WIDTH + Spec::EPS);
        auto* out = operands.out + size_t(token) * Spec::WIDTH;
        group.for_each(Spec::WIDTH, [&](int i) {
            out[i] = (x(i) - mean) * scale * operands.weight[i] + (Spec::HAS_BIAS ? operands.bias[i] : 0);
        });
    }
};

}  // namespace portable
