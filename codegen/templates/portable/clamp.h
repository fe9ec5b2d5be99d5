// out = min(max(x, low), high), where each limit is a tensor of one number.
#pragma once
#include "portable/elementwise.h"

namespace portable {

template <class Spec>
struct Clamp : Elementwise<Clamp<Spec>, Spec> {
    template <class ThreadGroup, class Operands>
    static GROUP_FUNCTION float element(const ThreadGroup& group, const Operands& operands, int token, int column) {
        return minimum(maximum(operands.x.at(group, token, column), *operands.low), *operands.high);
    }
};

}  // namespace portable
