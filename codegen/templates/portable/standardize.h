// out = (x - mean) * scale, with a mean and a scale for each column.
#pragma once
#include "portable/elementwise.h"

namespace portable {

template <class Spec>
struct Standardize : Elementwise<Standardize<Spec>, Spec> {
    template <class ThreadGroup, class Operands>
    static GROUP_FUNCTION float element(const ThreadGroup& group, const Operands& operands, int token, int column) {
        return (operands.x.at(group, token, column) - operands.mean[column]) * operands.scale[column];
    }
};

}  // namespace portable
