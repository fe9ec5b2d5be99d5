// Appends x to one of DeepSeek V4's caches (common/row_cache.h), after an optional RMSNorm, and RoPE.
// A thread group takes one token, and has work only if that token closes a group.
#pragma once
#include "portable/row_transforms.h"

namespace portable {

template <class Spec>
struct StoreRows {
    using Operands = typename Spec::Operands;
    using Shared = RowWriter<Spec>;
    static constexpr int RATIO = Spec::Rows::RATIO;

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int token) {
        const TokenPath path(group.batch, token);
        if ((path.position() + 1) % RATIO) return;
        group.template for_each<Shared::SIZE>([&](int i) { group.shared.values[i] = operands.x.at(group, token, i); });
        group.shared.store(group, operands, path, path.position() / RATIO);
    }
};

}  // namespace portable
