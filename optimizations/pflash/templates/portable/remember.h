// Keeps a pass's keys (heads.h). A team takes one KV head of a row.
#pragma once
#include "portable/heads.h"

namespace portable {

template <class Spec>
struct Remember {
    using Heads = ScorerHeads<Spec>;
    struct Operands {
        Input<typename Spec::X> x;
        float* keys;
        const float* k_norm;
    };
    struct Shared {};

    static LUCE_INLINE int items(const Counts& counts) { return counts.rows * Spec::KV_HEADS; }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int item) {
        int row = item / Spec::KV_HEADS, kv_head = item % Spec::KV_HEADS, token = team.work.sequences[0].cached + row;
        if (token < Spec::CAPACITY)
            Heads::normalise(team, operands.x, row, Heads::key_column(kv_head), operands.k_norm, operands.keys + Heads::key_at(kv_head, token));
    }
};

}  // namespace portable
