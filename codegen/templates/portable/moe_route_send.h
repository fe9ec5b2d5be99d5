// The router of a layer with offloaded experts. It also writes its choices, and for a peer the experts' input, to the
// link (common/expert_link.h). The work is divided as in moe_route.h.
#pragma once
#include "common/expert_link.h"
#include "portable/moe_route.h"

namespace portable {

template <class Spec>
struct MoeRouteSend : MoeRoute<Spec> {
    using Router = MoeRoute<Spec>;
    static constexpr int TOP_K = Router::TOP_K, WIDTH = Spec::WIDTH;

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const typename Spec::Operands& operands, int token) {
        // The input goes first, so that it crosses the bus while the experts are ranked.
        if constexpr (Spec::HAS_X)
            group.template for_each<WIDTH>(
                [&](int i) { operands.inputs[size_t(token) * WIDTH + i] = operands.x.at(group, token, i); });
        Router::run(group, operands, token);
        RoutingMessage& message = *operands.message;
        group.for_each(TOP_K, [&](int i) { message.experts()[token * TOP_K + i] = group.shared.chosen[i]; });
        if (token == 0 && group.is_leader()) message = {group.batch.counts.tokens, TOP_K, WIDTH};
    }
};

}  // namespace portable
