// A peer's first op in each layer: it fills the dispatch table from the routing that the main device has sent.
// The table also lists the experts that the peer lacks, which its grouped GEMMs skip.
//
// Work: one thread group does it all, since it must clear the counts before any pair is appended.
#pragma once
#include "common/expert_link.h"
#include "portable/moe_route.h"

namespace portable {

template <class Spec>
struct MoeReceive {
    using Operands = typename Spec::Operands;
    using Router = MoeRoute<Spec>;
    struct Shared {};

    static LUCE_INLINE int items(const Counts&) { return 1; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int) {
        const int tokens = group.batch.counts.tokens;
        group.for_each(Router::EXPERTS + 2, [&](int i) { operands.dispatch->counts[i] = 0; });
        group.sync();
        group.for_each(tokens * Router::TOP_K, [&](int pair) {
            const int expert = operands.message->experts()[pair];
            if (expert == RoutingMessage::STREAMED) return;
            if (tokens == 1) Router::set_only_pair(*operands.dispatch, expert, pair);
            else Router::append_pair(group, *operands.dispatch, expert, pair);
        });
    }
};

}  // namespace portable
