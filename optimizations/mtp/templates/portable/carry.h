// Keeps the state of each sequence's last committed row in its slot, for join.h.
//
// `carried` has WIDTH floats for each slot, and `log` for each row of the tree log. A chain's pass carries its last row.
// A tree's pass logs every row, and its commit (Spec::COMMITS) carries the path's last. A team takes a row.
#pragma once
#include "common/work.h"

namespace portable {

template <class Spec>
struct Carry {
    struct Operands {
        Input<typename Spec::States> states;
        float *carried, *log;
    };
    struct Shared {};

    static LUCE_INLINE int items(const Counts& counts) { return counts.rows; }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int row) {
        const luce_sequence& sequence = team.work.sequences[team.work.rows[row].sequence];
        bool is_tree = sequence.log_row >= 0, logs = is_tree && !Spec::COMMITS;
        if (!logs && row + 1 < sequence.first_row + sequence.rows) return;
        float* logged = is_tree ? operands.log + (sequence.log_row + team.work.rows[row].node) * Spec::WIDTH : nullptr;
        float* to = logs ? logged : operands.carried + sequence.slot * Spec::WIDTH;
        team.each(Spec::WIDTH, [&](int i) { to[i] = Spec::COMMITS ? logged[i] : operands.states.at(team, row, i); });
    }
};

}  // namespace portable
