// DFlash2's selector: makes the edges of a row's Candidates depend on the token before.
//
// Edge (a, b) gains sum(predecessors[a] * hidden * successors[b]); then each a's edges are normalised over the first
// TOP_K. A team takes a row, and unpacks the codebooks' rows for its candidates RUN ranks at a time.
#pragma once
#include "portable/candidates.h"

namespace portable {

template <class Spec>
struct Select {
    static constexpr int RUN = 128, KEPT = Spec::TOP_K < WAYS ? Spec::TOP_K : WAYS;

    struct Operands {
        Input<typename Spec::Hidden> hidden;
        Candidates* candidates;
        const uint8_t *predecessors, *successors;
    };

    struct Shared {
        float before[WAYS][RUN + 1], after[WAYS][RUN + 1];  // padded, to spread the ways over a GPU's banks
        float scores[WAYS][WAYS];
    };

    static LUCE_INLINE int items(const Counts& counts) { return counts.rows; }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int row) {
        Shared& shared = team.shared;
        Candidates& own = operands.candidates[row];
        int node = team.work.rows[row].node;
        bool follows_root = node <= !Spec::SHIFTED;
        team.each(WAYS * WAYS, [&](int i) { shared.scores[i / WAYS][i % WAYS] = own.edges[0][i % WAYS]; });
        for (int first = 0; first < Spec::RANK; first += RUN) {
            int ranks = smaller(RUN, Spec::RANK - first);
            team.each(WAYS * ranks, [&](int i) {
                int way = i / ranks, rank = first + i % ranks;
                size_t previous = follows_root ? team.work.rows[row - node].token : operands.candidates[row - 1].tokens[way];
                shared.before[way][i % ranks] = weight_as_filed<typename Spec::Predecessors>(operands.predecessors, previous * Spec::RANK + rank) *
                                                operands.hidden.at(team, row, rank);
                shared.after[way][i % ranks] = weight_as_filed<typename Spec::Successors>(operands.successors, size_t(own.tokens[way]) * Spec::RANK + rank);
            });
            team.sync();
            team.each(WAYS * WAYS, [&](int i) {
                float sum = 0;
                for (int rank = 0; rank < ranks; rank++) sum += shared.before[i / WAYS][rank] * shared.after[i % WAYS][rank];
                shared.scores[i / WAYS][i % WAYS] += sum;
            });
            team.sync();
        }
        team.each(WAYS * WAYS, [&](int i) {
            const float* scores = shared.scores[i / WAYS];
            float top = -INFINITY, total = 0;
            for (int way = 0; way < KEPT; way++) top = larger(top, scores[way]);
            for (int way = 0; way < KEPT; way++) total += expf(scores[way] - top);
            own.edges[i / WAYS][i % WAYS] = i % WAYS < KEPT ? scores[i % WAYS] - top - logf(total) : -INFINITY;
        });
    }
};

}  // namespace portable
