// What a drafter offers a tree, and the scores from which it is picked.
#pragma once
#include "common/work.h"
#include "model.h"

namespace portable {

constexpr int WAYS = 16;

// For each row of a block: the best tokens for its position, in order, and the log-probability of taking each (second
// index) after each of the row before (first index). The block's root counts as candidate 0.
struct Candidates {
    int32_t tokens[WAYS];
    float edges[WAYS][WAYS];
};

// For each row and each stretch of its scores: the best, as Ranked, and the sum of exp(score - best) in fixed point.
struct Stretch {
    static constexpr int TOKENS = 1024;
    static constexpr float ONE = 1 << 20;
    uint64_t best;
    uint32_t mass;
};

// A row's logits, with a bias where Spec::BIASED.
template <class Spec>
struct DraftScores {
    static constexpr int STRETCHES = ceil_div(Spec::TOKENS, Stretch::TOKENS);
    Input<typename Spec::Logits> logits;
    Input<typename Spec::Bias> bias;

    // Calls visit(score, token) for each token of a stretch.
    template <class Team, class Visit>
    TEAM_CODE void each(const Team& team, int row, int stretch, Visit visit) const {
        int first = stretch * Stretch::TOKENS;
        team.each(smaller(Stretch::TOKENS, Spec::TOKENS - first), [&](int i) {
            float score = logits.at(team, row, first + i);
            visit(Spec::BIASED ? score + bias.at(team, row, first + i) : score, first + i);
        });
    }
};

}  // namespace portable
