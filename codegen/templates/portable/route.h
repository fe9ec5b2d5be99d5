// Chooses a row's experts (Route in models/ops.py), and joins their lists (common/routing.h).
// A team takes a row. It finds one expert in each round, and then a thread takes each of the chosen.
#pragma once
#include "common/routing.h"
#include "common/work.h"

namespace portable {

template <class Spec>
struct Route {
    using Lists = Routing<typename Spec::Lists>;
    static constexpr int EXPERTS = Lists::EXPERTS, USED = Lists::USED;

    struct Operands {
        float* out;
        Input<typename Spec::X> x;
        Lists* lists;
        const float *bias, *expert_factors;
        int32_t* uses;  // of each expert, in all passes so far; may be null
    };
    struct Shared {
        // A softmax is left at its logit, since only the shares among the chosen count.
        float scores[EXPERTS], merits[EXPERTS];
        int chosen[USED];
    };

    static LUCE_INLINE int items(const Counts& counts) { return counts.rows; }
    static LUCE_INLINE float logistic(float x) { return 1 / (1 + expf(smaller(-x, 80.f))); }

    template <class Team>
    static TEAM_CODE void run(const Team& team, const Operands& operands, int row) {
        Shared& shared = team.shared;
        float gate = Spec::GATES_SHARED ? logistic(operands.x.at(team, row, Spec::FIRST + EXPERTS)) : 1;
        team.each(EXPERTS, [&](int expert) {
            float logit = Spec::SHARPNESS * operands.x.at(team, row, Spec::FIRST + expert);
            shared.scores[expert] = Spec::SIGMOID ? logistic(logit) : logit;
            shared.merits[expert] = shared.scores[expert] + (Spec::BIASED ? operands.bias[expert] : 0);
        });
        // Each round takes the best below the last, so even a NaN gives distinct experts.
        uint64_t last = ~uint64_t(0);
        for (int choice = 0; choice < USED; choice++) {
            uint64_t best = 0;
            team.each(EXPERTS, [&](int expert) {
                uint64_t own = Ranked::of(shared.merits[expert], expert);
                best = own < last ? larger(best, own) : best;
            });
            last = team.highest(best);
            if (team.leads()) shared.chosen[choice] = Ranked::index(last);
        }
        team.sync();

        auto share = [&](int choice) {
            float score = shared.scores[shared.chosen[choice]];
            return Spec::SIGMOID ? score : expf(score - shared.scores[shared.chosen[0]]);
        };
        float total = 0, *out = operands.out + row * (2 * USED + 1);
        team.each(USED, [&](int choice) { total += share(choice); });
        total = team.sum(total);
        team.each(USED, [&](int choice) {
            int expert = shared.chosen[choice];
            out[choice] = share(choice) / total * Spec::FACTOR * (operands.expert_factors ? operands.expert_factors[expert] : 1);
            out[USED + choice] = expert;
            enlist(team, *operands.lists, expert, row * USED + choice);
            if (operands.uses) team.count_up(operands.uses[expert]);
        });
        if (team.leads()) out[2 * USED] = gate;
    }

    template <class Team>
    static TEAM_CODE void enlist(const Team& team, Lists& lists, int expert, int pair) {
        int place = team.count_up(lists.counts[expert]), jobs[2];
        lists.pairs[expert][place] = pair;
        for (int tall = 0; tall < 2; tall++) jobs[tall] = place % Lists::height(tall) ? -1 : team.count_up(lists.counts[EXPERTS + tall]);
        for (int tall = 0; tall < 2; tall++)
            if (jobs[tall] >= 0) lists.jobs[tall][jobs[tall]] = {expert, place};
    }
};

}  // namespace portable
