// One side of DFlash2's convolution along a block: out[j] = sum over t of (base[t] + change[j][t]) * x[j - t].
//
// `base` is [side][tap][WIDTH], and a row of `change` is [side][tap][WIDTH / GROUP]. A team takes a piece of a row.
#pragma once
#include "common/work.h"

namespace portable {

template <class Spec>
struct Blend {
    static constexpr int PIECE = 512, PIECES = ceil_div(Spec::WIDTH, PIECE);

    struct Operands {
        float* out;
        Input<typename Spec::X> x;
        Input<typename Spec::Change> change;
        const float* base;
    };
    struct Shared {};

    static LUCE_INLINE int items(const Counts& counts) { return counts.rows * PIECES; }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int item) {
        int row = item / PIECES, first = item % PIECES * PIECE, taps = smaller(Spec::TAPS, team.work.rows[row].node + 1);
        team.each(smaller(PIECE, Spec::WIDTH - first), [&](int i) {
            int column = first + i;
            float sum = 0;
            for (int tap = 0; tap < taps; tap++) {
                int at = (Spec::SIDE * Spec::TAPS + tap) * Spec::WIDTH + column;
                sum += (operands.base[at] + operands.change.at(team, row, at / Spec::GROUP)) * operands.x.at(team, row - tap, column);
            }
            operands.out[size_t(row) * Spec::WIDTH + column] = sum;
        });
    }
};

}  // namespace portable
