// RMSNorm of each group of SIZE columns, for the norms that no tuned kernel absorbs.
// A thread group takes one group of one token.
#pragma once
#include "common/work.h"

namespace portable {

template <class Spec>
struct RmsNorm {
    using Operands = typename Spec::Operands;
    struct Shared {};
    static constexpr int GROUPS = Spec::WIDTH / Spec::SIZE;

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens * GROUPS; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int item) {
        auto x = [&](int i) { return operands.x.at(group, item / GROUPS, item % GROUPS * Spec::SIZE + i); };
        float squares = 0;
        group.for_each_summand(Spec::SIZE, [&](int i) { squares += x(i) * x(i); });
        float scale = 1 / sqrtf(group.reduce_sum(squares) / Spec::SIZE + Spec::EPS);
        auto* out = operands.out + size_t(item) * Spec::SIZE;
        group.for_each(Spec::SIZE, [&](int i) { out[i] = x(i) * scale * (Spec::HAS_WEIGHT ? operands.weight[i] : 1); });
    }
};

}  // namespace portable
