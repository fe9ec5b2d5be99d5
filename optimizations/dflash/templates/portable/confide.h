// DSpark's confidence head gives the chance of a row's best token, and its other Candidates share what is left.
// A team takes a row, and a thread one of its candidates.
#pragma once
#include "portable/candidates.h"

namespace portable {

template <class Spec>
struct Confide {
    struct Operands {
        Input<typename Spec::Hidden> of_hidden;
        Input<typename Spec::Previous> of_previous;
        Candidates* candidates;
        const float* bias;
    };
    struct Shared {};

    static LUCE_INLINE int items(const Counts& counts) { return counts.rows; }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int row) {
        auto& edges = operands.candidates[row].edges;
        float logit = operands.of_hidden.at(team, row, 0) + operands.of_previous.at(team, row, 0) + *operands.bias;
        float chance = 1 / (1 + expf(-logit)), left = (1 - chance) / larger(1 - expf(edges[0][0]), 1e-6f);
        team.sync();
        team.each(WAYS, [&](int way) { edges[0][way] = logf(way ? smaller(left * expf(edges[0][way]), 0.99f * chance) : chance); });
    }
};

}  // namespace portable
