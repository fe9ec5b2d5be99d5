// Empties the experts' lists (common/routing.h) before a pass's first layer is routed. One team does it.
#pragma once
#include "common/work.h"

namespace portable {

template <class Spec>
struct Unroute {
    struct Operands {
        int32_t* counts;
    };
    struct Shared {};

    static LUCE_INLINE int items(const Counts&) { return 1; }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int) {
        team.each(Spec::COUNTS, [&](int i) { operands.counts[i] = 0; });
    }
};

}  // namespace portable
