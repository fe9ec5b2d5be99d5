// Adds up a row's experts (Mix in models/ops.py), and empties their lists for the next layer. x is [row][USED][WIDTH].
// A team takes a piece of a row, or all of it where there are norms.
#pragma once
#include "portable/unroute.h"

namespace portable {

template <class Spec>
struct Mix {
    static constexpr int WIDTH = Spec::WIDTH, USED = Spec::USED, PIECE = Spec::NORMED ? WIDTH : 256, PIECES = ceil_div(WIDTH, PIECE);

    struct Operands {
        float* out;
        Input<typename Spec::X> x;
        Input<typename Spec::Routes> routes;
        Input<typename Spec::Beside> shared;
        int32_t* counts;
        const float *shared_norm, *routed_norm;
    };
    struct Shared {};

    static LUCE_INLINE int items(const Counts& counts) { return counts.rows * PIECES; }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int item) {
        int row = item / PIECES, first = item % PIECES * PIECE;
        float* __restrict out = operands.out + size_t(row) * WIDTH + first;
        float weights[USED], gate = operands.routes.at(team, row, 2 * USED), shared_squares = 0, routed_squares = 0;
        for (int choice = 0; choice < USED; choice++) weights[choice] = operands.routes.at(team, row, choice);
        auto shared_at = [&](int i) { return gate * operands.shared.at(team, row, first + i); };
        team.each(smaller(PIECE, WIDTH - first), [&](int i) {
            float shared = shared_at(i), routed = 0;
            for (int choice = 0; choice < USED; choice++) routed += weights[choice] * operands.x.at(team, row, choice * WIDTH + first + i);
            out[i] = Spec::NORMED ? routed : shared + routed;
            shared_squares += shared * shared, routed_squares += routed * routed;
        });
        if constexpr (Spec::NORMED) {
            float shared_scale = 1 / sqrtf(team.sum(shared_squares) / WIDTH + Spec::EPS);
            float routed_scale = 1 / sqrtf(team.sum(routed_squares) / WIDTH + Spec::EPS);
            team.each(WIDTH, [&](int i) {
                out[i] = shared_at(i) * shared_scale * operands.shared_norm[i] + out[i] * routed_scale * operands.routed_norm[i];
            });
        }
        if (item == 0) Unroute<Spec>::run(team, {operands.counts}, 0);
    }
};

}  // namespace portable
