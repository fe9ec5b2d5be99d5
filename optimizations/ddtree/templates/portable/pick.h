// The second op of top-k: fills a row's Candidates (candidates.h), each with its probability over the whole vocabulary.
//
// A team takes a row. It keeps the best unused score of every stretch, so a pick reads one stretch again and no more.
// With Spec::FEEDS it only finds the best token, and makes that the token of the block's next row.
// With Spec::CHAINED the scores hold only after the best token of the row before, so nothing follows its others.
#pragma once
#include "portable/candidates.h"

namespace portable {

template <class Spec>
struct Pick {
    using Scores = DraftScores<Spec>;

    struct Operands {
        Scores scores;
        const Stretch* stretches;
        Candidates* candidates;
        const float* target_tokens;  // null unless the drafter has a vocabulary of its own

        LUCE_INLINE int token_of(uint64_t ranked) const {
            int token = smaller(unsigned(Ranked::index(ranked)), Spec::TOKENS - 1u);
            return target_tokens ? smaller(unsigned(target_tokens[token]), VOCAB - 1u) : token;
        }
    };

    struct Shared {
        uint64_t unused[Scores::STRETCHES];
    };

    static LUCE_INLINE int items(const Counts& counts) { return counts.rows; }

    template <class Team>
    static TEAM_CODE uint64_t best_unused(const Team& team) {
        uint64_t best = 0;
        team.each(Scores::STRETCHES, [&](int i) { best = larger(best, team.shared.unused[i]); });
        return team.highest(best);
    }

    template <class Team>
    static TEAM_CODE void feed(const Team& team, int row, int token) {
        luce_row* rows = team.work.rows;
        if (!team.leads() || rows[row].node + 1 == team.work.sequences[rows[row].sequence].rows) return;
        // Where the root's row proposes nothing, the root itself comes before the next row.
        rows[row + 1].token = Spec::SHIFTED || rows[row].node > 0 ? token : rows[row].token;
    }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int row) {
        const Stretch* stretches = operands.stretches + row * Scores::STRETCHES;
        // Each thread only ever reads the entries that it wrote.
        team.each(Scores::STRETCHES, [&](int i) { team.shared.unused[i] = stretches[i].best; });
        uint64_t best = best_unused(team);
        if constexpr (Spec::FEEDS) return feed(team, row, operands.token_of(best));

        float top = Ranked::score(best), mass = 0;
        team.each(Scores::STRETCHES, [&](int i) { mass += stretches[i].mass * expf(Ranked::score(stretches[i].best) - top); });
        float log_total = top + logf(team.sum(mass) / Stretch::ONE);

        Candidates& out = operands.candidates[row];
        for (int way = 0; way < WAYS; way++) {
            if (team.leads()) out.tokens[way] = operands.token_of(best);
            float edge = best ? Ranked::score(best) - log_total : -INFINITY;
            team.each(WAYS, [&](int before) { out.edges[before][way] = Spec::CHAINED && before ? -INFINITY : edge; });
            int stretch = best ? Ranked::index(best) / Stretch::TOKENS : 0;
            uint64_t next = 0;
            operands.scores.each(team, row, stretch, [&](float score, int token) {
                uint64_t ranked = Ranked::of(score, token);
                next = larger(next, ranked < best ? ranked : 0);
            });
            next = team.highest(next);
            team.each(Scores::STRETCHES, [&](int i) {
                if (i == stretch) team.shared.unused[i] = next;
            });
            best = best_unused(team);
        }
    }
};

}  // namespace portable
