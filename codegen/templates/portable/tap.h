// Copies x from column SKIPPED on, with a branch added where Spec::BRANCHED, to the columns from FIRST of rows that are
// ALL floats wide. A team takes a piece of a row.
#pragma once
#include "common/work.h"

namespace portable {

template <class Spec>
struct Tap {
    static constexpr int PIECE = 1024, PIECES = ceil_div(Spec::WIDTH, PIECE);

    struct Operands {
        float* out;
        Input<typename Spec::X> x;
        Input<typename Spec::Branch> branch;
    };
    struct Shared {};

    static LUCE_INLINE int items(const Counts& counts) { return counts.rows * PIECES; }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int item) {
        int row = item / PIECES, first = item % PIECES * PIECE;
        float* __restrict out = operands.out + size_t(row) * Spec::ALL + Spec::FIRST + first;
        team.each(smaller(PIECE, Spec::WIDTH - first), [&](int i) {
            int column = Spec::SKIPPED + first + i;
            float value = operands.x.at(team, row, column);
            out[i] = Spec::BRANCHED ? value + operands.branch.at(team, row, column) : value;
        });
    }
};

}  // namespace portable
