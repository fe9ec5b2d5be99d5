// The attention that each of the question's last QUERIES rows pays to each token, at its highest over the layers so far:
// [QUERIES][HEADS][CAPACITY] floats. A team takes one head of one of those rows, and a thread takes a token.
#pragma once
#include "portable/heads.h"

namespace portable {

template <class Spec>
struct Weigh {
    using Heads = ScorerHeads<Spec>;
    struct Operands {
        Input<typename Spec::X> x;
        const float *keys, *q_norm;
        float *logits, *weights;
    };
    struct Shared {
        float query[Spec::DIM];
    };

    static LUCE_INLINE int items(const Counts&) { return Spec::QUERIES * Spec::HEADS; }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int item) {
        const luce_sequence& sequence = team.work.sequences[0];
        if (sequence.log_row < 0) return;
        int head = item / Spec::QUERIES, query = item % Spec::QUERIES, row = larger(sequence.rows - 1 - query, 0);
        int tokens = smaller(sequence.cached + row + 1, Spec::CAPACITY);
        size_t at = size_t(query * Spec::HEADS + head) * Spec::CAPACITY;
        float *logits = operands.logits + at, *weights = operands.weights + at, top = -INFINITY, total = 0;
        const float* keys = operands.keys + Heads::key_at(head / Heads::GROUPED, 0);
        Heads::normalise(team, operands.x, row, Heads::query_column(head), operands.q_norm, team.shared.query);
        team.each(tokens, [&](int token) { top = larger(top, logits[token] = Heads::match(team.shared.query, keys + token * Spec::DIM)); });
        top = team.highest(top);
        team.each(tokens, [&](int token) { total += logits[token] = expf(logits[token] - top); });
        total = team.sum(total);
        team.each(tokens, [&](int token) { weights[token] = larger(Spec::IS_FIRST ? 0.f : weights[token], logits[token] / total); });
    }
};

}  // namespace portable
