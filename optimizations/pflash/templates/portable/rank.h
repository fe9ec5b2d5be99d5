// Lists the cells of the whole text from the best to the worst, once a question has an output, as the last one does.
// A thread takes a cell, and counts those that beat it.
#pragma once

namespace portable {

template <class Spec>
struct Rank {
    static constexpr int TEAM_CELLS = 128;
    struct Operands {
        float* order;
        const float* scores;
    };
    struct Shared {};

    static LUCE_INLINE int items(const Counts& counts) { return counts.outputs ? ceil_div(Spec::MOST_CELLS, TEAM_CELLS) : 0; }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int item) {
        const luce_sequence& sequence = team.work.sequences[0];
        int cells = smaller(ceil_div(sequence.skipped + sequence.cached - Spec::LEAD, Spec::CELL), Spec::MOST_CELLS);
        team.each(smaller(TEAM_CELLS, cells - item * TEAM_CELLS), [&](int i) {
            int cell = item * TEAM_CELLS + i, better = 0;
            uint64_t own = Ranked::of(operands.scores[cell], cell);
            for (int other = 0; other < cells; other++) better += Ranked::of(operands.scores[other], other) > own;
            operands.order[better] = cell;
        });
    }
};

}  // namespace portable
