// The first op of top-k: sums up each Stretch of a row's scores (candidates.h). A team takes one stretch.
#pragma once
#include "portable/candidates.h"

namespace portable {

template <class Spec>
struct Survey {
    using Scores = DraftScores<Spec>;

    struct Operands {
        Scores scores;
        Stretch* stretches;
    };
    struct Shared {};

    static LUCE_INLINE int items(const Counts& counts) { return counts.rows * Scores::STRETCHES; }

    // Stretch::ONE * exp(x) for x <= 0, within 0.3%: ample for weighing proposals, and a CPU does it in vectors.
    static LUCE_INLINE int fixed_exp(float x) {
        float power = larger(x * 1.442695f + 20.f, -1.f) + 127.f;
        int whole = int(power);
        float part = power - whole;
        return int(bits_as<float>(whole << 23) * (1.f + part * (0.6565f + 0.3435f * part)));
    }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int item) {
        int row = item / Scores::STRETCHES, stretch = item % Scores::STRETCHES;
        uint64_t best = 0;
        operands.scores.each(team, row, stretch, [&](float score, int token) { best = larger(best, Ranked::of(score, token)); });
        best = team.highest(best);
        float top = Ranked::score(best);
        uint32_t mass = 0;
        operands.scores.each(team, row, stretch, [&](float score, int) { mass += fixed_exp(score - top); });
        mass = team.sum(mass);
        if (team.leads()) operands.stretches[item] = {best, mass};
    }
};

}  // namespace portable
