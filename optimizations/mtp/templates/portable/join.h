// The input of an MTP block (models/ops.py): each row's embedding beside the state of the row before it, both normed.
//
// `states` has WIDTH floats for each row, and `carried` for each slot: what came before the sequence's first row here.
// Zeros come before a text's first token, and without Spec::HAS_STATES before every row but a sequence's first.
// A team takes one half of a row.
#pragma once
#include "common/work.h"

namespace portable {

template <class Spec>
struct Join {
    struct Operands {
        float* out;
        Input<typename Spec::Embedded> embedded;
        Input<typename Spec::States> states;
        const float *carried, *token_norm, *state_norm;
    };
    struct Shared {};

    static LUCE_INLINE int items(const Counts& counts) { return 2 * counts.rows; }

    template <class Team, class Source>
    static TEAM_CODE void normalise(const Team& team, float* out, const float* weight, Source source) {
        float squares = 0;
        team.each(Spec::WIDTH, [&](int i) { out[i] = source(i), squares += out[i] * out[i]; });
        float scale = 1 / sqrtf(team.sum(squares) / Spec::WIDTH + Spec::EPS);
        team.each(Spec::WIDTH, [&](int i) { out[i] *= scale * weight[i]; });
    }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int item) {
        int row = item / 2, parent = team.work.rows[row].parent;
        const luce_sequence& sequence = team.work.sequences[team.work.rows[row].sequence];
        const int first_row = sequence.first_row, slot = sequence.slot, cached = sequence.cached;
        float* out = operands.out + size_t(item) * Spec::WIDTH;
        if (item % 2 == 0) return normalise(team, out, operands.token_norm, [&](int i) { return operands.embedded.at(team, row, i); });
        normalise(team, out, operands.state_norm, [&](int i) {
            if (parent < 0) return cached ? operands.carried[slot * Spec::WIDTH + i] : 0.f;
            return Spec::HAS_STATES ? operands.states.at(team, first_row + parent, i) : 0.f;
        });
    }
};

}  // namespace portable
