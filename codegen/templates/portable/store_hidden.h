// Saves a chunk of a vision encoder's residual stream for the next stage. A thread group takes one patch.
#pragma once
#include "portable/encoder_caches.h"

namespace portable {

template <class Spec>
struct StoreHidden {
    using Operands = typename Spec::Operands;
    struct Shared {};

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int token) {
        float* __restrict to = operands.hidden + size_t(index_in_image(group, token)) * Spec::WIDTH;
        group.template for_each<Spec::WIDTH>([&](int column) { to[column] = operands.x.at(group, token, column); });
    }
};

}  // namespace portable
