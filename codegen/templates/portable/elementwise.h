// The base of a portable op that computes each element of its output by itself.
// The op defines element(group, operands, token, column). A thread group takes one segment of one token.
#pragma once
#include "common/work.h"

namespace portable {

template <class Op, class Spec, int WIDTH = Spec::WIDTH, int OFFSET = 0>
struct Elementwise {
    using Operands = typename Spec::Operands;
    struct Shared {};
    static constexpr int SEGMENT = 1024;
    static constexpr int SEGMENTS = ceil_div(WIDTH, SEGMENT);

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens * SEGMENTS; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int item) {
        int token = item / SEGMENTS;
        int first = item % SEGMENTS * SEGMENT;
        auto* __restrict out = operands.out + size_t(token) * Spec::WIDTH + OFFSET + first;
        group.for_each(minimum(SEGMENT, WIDTH - first),
                       [&](int i) { out[i] = Op::element(group, operands, token, first + i); });
    }
};

}  // namespace portable
