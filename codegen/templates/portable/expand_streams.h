// Copies x to every residual stream. Any lagged `pre` after them selects the first stream.
#pragma once
#include "portable/elementwise.h"

namespace portable {

template <class Spec>
struct ExpandStreams : Elementwise<ExpandStreams<Spec>, Spec> {
    template <class ThreadGroup, class Operands>
    static GROUP_FUNCTION float element(const ThreadGroup& group, const Operands& operands, int token, int column) {
        constexpr int SIZE = Spec::Streams::SIZE, COLUMNS = Spec::Streams::COUNT * SIZE;
        return column < COLUMNS ? operands.x.at(group, token, column % SIZE) : column == COLUMNS;
    }
};

}  // namespace portable
