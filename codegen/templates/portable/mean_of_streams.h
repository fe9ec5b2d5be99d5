// The mean of the residual streams, which is the hidden state that a drafter reads.
#pragma once
#include "portable/elementwise.h"

namespace portable {

template <class Spec>
struct MeanOfStreams : Elementwise<MeanOfStreams<Spec>, Spec> {
    template <class ThreadGroup, class Operands>
    static GROUP_FUNCTION float element(const ThreadGroup& group, const Operands& operands, int token, int column) {
        float sum = 0;
        for (int i = 0; i < Spec::Streams::COUNT; i++) sum += operands.x.at(group, token, i * Spec::WIDTH + column);
        return sum / Spec::Streams::COUNT;
    }
};

}  // namespace portable
