// The MoE router: picks a token's top-k experts, and appends the token to their lists in the dispatch table
// (common/routing.h).
//
// Layout: the output is an ExpertChoice for each [token][TOP_K].
// Work: a thread group takes one token. The experts fall into TOP_K groups, and the lowest of the groups' maxima is
// a lower bound on the chosen scores. Each of the few experts that reach it gets its rank by counting those above it.
// Hash routing ranks the experts by how often the token's row lists them, so they are distinct whatever a file holds.
#pragma once
#include "common/routing.h"
#include "common/work.h"

namespace portable {

template <class Spec>
struct MoeRoute {
    using Dispatch = DispatchTable<typename Spec::Dispatch>;
    static constexpr int EXPERTS = Dispatch::EXPERTS;
    static constexpr int TOP_K = Dispatch::TOP_K;

    using Operands = typename Spec::Operands;
    struct Shared {
        // With softmax routing the scores stay logits, because the weights are renormalized over the chosen experts.
        float scores[EXPERTS];
        // These are ScoredIndex values of the biased scores. All differ, so even NaNs give distinct experts.
        uint64_t keys[EXPERTS], candidates[EXPERTS], group_max[TOP_K];
        int32_t candidate_count, chosen[TOP_K];
    };

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int token) {
        Shared& shared = group.shared;
        // A negative id stands for a given embedding.
        const int id = Spec::HAS_TOKEN_TABLE || Spec::HAS_IMAGE_BIAS ? group.batch.tokens[token].id : 0;
        group.for_each(EXPERTS, [&](int expert) {
            float score = score_of(Spec::LOGIT_SCALE * operands.logits.at(group, token, expert));
            float key = score + (Spec::HAS_SELECTION_BIAS ? operands.selection_bias[expert] : 0);
            if (Spec::HAS_IMAGE_BIAS && id < 0) key = score + operands.image_bias[expert];
            if (Spec::HAS_TOKEN_TABLE && id >= 0) {
                key = 0;
                for (int i = 0; i < TOP_K; i++) key += operands.token_table[id * TOP_K + i] == expert;
                score *= key;
            }
            shared.scores[expert] = score;
            shared.keys[expert] = ScoredIndex::pack(key, expert);
        });
        choose_experts(group);

        auto weight = [&](int choice) {
            float score = shared.scores[shared.chosen[choice]];
            return Spec::Scoring::SOFTMAX ? expf(score - shared.scores[shared.chosen[0]]) : score;
        };
        float total = Spec::Scoring::SQRT_SOFTPLUS ? 1e-20f : 0;
        for (int choice = 0; choice < TOP_K; choice++) total += weight(choice);
        group.for_each(TOP_K, [&](int choice) {
            int expert = shared.chosen[choice];
            float scale = Spec::HAS_EXPERT_SCALES ? operands.expert_scales[expert] : 1;
            operands.out[token * TOP_K + choice] = {expert, weight(choice) / total * Spec::SCALING_FACTOR * scale};
            if (group.batch.counts.tokens == 1) set_only_pair(*operands.dispatch, expert, choice);
            else append_pair(group, *operands.dispatch, expert, token * TOP_K + choice);
            // The host decides from these counts which experts to offload.
            if constexpr (Spec::HAS_USAGE_COUNTS) group.atomic_increment(operands.usage_counts[expert]);
        });
    }

    static LUCE_INLINE float score_of(float logit) {
        if constexpr (Spec::Scoring::SQRT_SOFTPLUS) return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
        else return Spec::Scoring::SIGMOID ? logistic(logit) : logit;
    }

    // Fills `chosen` from `keys`, in descending order.
    template <class ThreadGroup>
    static GROUP_FUNCTION void choose_experts(const ThreadGroup& group) {
        Shared& shared = group.shared;
        if (group.is_leader()) shared.candidate_count = 0;
        group.sync();
        group.for_each(TOP_K, [&](int first) {
            uint64_t best = 0;
            for (int n = 0; n < EXPERTS / TOP_K; n++) best = maximum(best, shared.keys[first + n * TOP_K]);
            shared.group_max[first] = best;
        });
        group.sync();
        uint64_t bound = shared.group_max[0];
        for (int i = 1; i < TOP_K; i++) bound = minimum(bound, shared.group_max[i]);
        group.for_each(EXPERTS, [&](int expert) {
            uint64_t key = shared.keys[expert];
            if (key >= bound) shared.candidates[group.atomic_increment(shared.candidate_count)] = key;
        });
        group.sync();
        const int count = shared.candidate_count;
        group.for_each(count, [&](int i) {
            int rank = 0;
            for (int other = 0; other < count; other++) rank += shared.candidates[other] > shared.candidates[i];
            if (rank < TOP_K) shared.chosen[rank] = ScoredIndex::index(shared.candidates[i]);
        });
        group.sync();
    }

    // With one token each pair is an M tile, which saves two round trips of atomics.
    static LUCE_INLINE void set_only_pair(Dispatch& dispatch, int expert, int choice) {
        dispatch.counts[expert] = 1;
        dispatch.pairs[expert][0] = choice;
        for (int large = 0; large < 2; large++) {
            dispatch.m_tiles[large][choice] = {expert, 0};
            if (choice == 0) dispatch.counts[EXPERTS + large] = TOP_K;
        }
    }

    // Appends a pair to its expert's list. The first pair of an M tile also appends that tile.
    template <class ThreadGroup>
    static GROUP_FUNCTION void append_pair(const ThreadGroup& group, Dispatch& dispatch, int expert, int pair) {
        int position = group.atomic_increment(dispatch.counts[expert]), m_tiles[2];
        dispatch.pairs[expert][position] = pair;
        for (int large = 0; large < 2; large++)
            m_tiles[large] =
                position % Dispatch::block_m(large) ? -1 : group.atomic_increment(dispatch.counts[EXPERTS + large]);
        for (int large = 0; large < 2; large++)
            if (m_tiles[large] >= 0) dispatch.m_tiles[large][m_tiles[large]] = {expert, position};
    }
};

}  // namespace portable
