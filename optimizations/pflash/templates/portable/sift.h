// Chooses the blocks of keys that each block of rows attends to, as a 64-bit mask for each [row][KV head].
//
// A few of the block's queries are matched with the other blocks' mean keys. A block is seen if it gets ALPHA times the
// weight of the best, and the first and the NEAR nearest always are. The question sees everything.
// A team takes one KV head of a block of rows, and a thread takes a block of keys.
#pragma once
#include "portable/heads.h"

namespace portable {

template <class Spec>
struct Sift {
    using Heads = ScorerHeads<Spec>;
    static constexpr int SAMPLES = 16, NEAR = 4;
    struct Operands {
        uint64_t* masks;
        Input<typename Spec::X> x;
        const float *means, *q_norm;
    };
    struct Shared {
        float query[Spec::DIM], logits[64], weights[64];
    };

    static LUCE_INLINE int items(const Counts& counts) { return ceil_div(counts.rows, Spec::BLOCK) * Spec::KV_HEADS; }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int item) {
        const luce_sequence& sequence = team.work.sequences[0];
        int first_row = item / Spec::KV_HEADS * Spec::BLOCK, kv_head = item % Spec::KV_HEADS;
        int rows = smaller(Spec::BLOCK, team.work.counts.rows - first_row);
        int candidates = smaller((sequence.cached + first_row) / Spec::BLOCK, 63) - NEAR;
        uint64_t mask = ~uint64_t(0);
        if (sequence.log_row < 0 && candidates > 0) mask = 1 | mask << (candidates + 1) | chosen(team, operands, kv_head, first_row, rows, candidates) << 1;
        team.each(rows, [&](int row) { operands.masks[(first_row + row) * Spec::KV_HEADS + kv_head] = mask; });
    }

    // A bit for each of the blocks after the first.
    template <class Team>
    static TEAM_CODE uint64_t chosen(const Team& team, const Operands& operands, int kv_head, int first_row, int rows, int candidates) {
        Shared& shared = team.shared;
        const float* means = operands.means + (kv_head * 64 + 1) * Spec::DIM;
        team.each(candidates, [&](int i) { shared.weights[i] = 0; });
        for (int sample = 0; sample < SAMPLES; sample++) {
            int row = first_row + (2 * sample + 1) * rows / (2 * SAMPLES), head = kv_head * Heads::GROUPED + sample % Heads::GROUPED;
            Heads::normalise(team, operands.x, row, Heads::query_column(head), operands.q_norm, shared.query);
            Heads::rotate(team, shared.query, team.work.sequences[0].cached + row, 0);
            float top = -INFINITY, total = 0;
            team.each(candidates, [&](int i) { top = larger(top, shared.logits[i] = Heads::match(shared.query, means + i * Spec::DIM)); });
            top = team.highest(top);
            team.each(candidates, [&](int i) { total += shared.logits[i] = expf(shared.logits[i] - top); });
            total = team.sum(total);
            team.each(candidates, [&](int i) { shared.weights[i] += shared.logits[i] / total; });
            team.sync();
        }
        float best = 0;
        uint64_t bits = 0;
        team.each(candidates, [&](int i) { best = larger(best, shared.weights[i]); });
        best = team.highest(best);
        team.each(candidates, [&](int i) { bits |= uint64_t(shared.weights[i] >= Spec::ALPHA * best) << i; });
        return team.sum(bits);
    }
};

}  // namespace portable
