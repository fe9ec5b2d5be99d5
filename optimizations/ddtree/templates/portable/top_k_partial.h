// The first pass of the drafter's top-k: computes the SegmentSummary of each segment of a position's scores
// (candidates.h). A thread group takes one segment.
#pragma once
#include "portable/candidates.h"

namespace portable {

template <class Spec>
struct TopKPartial {
    using Scores = DraftScores<Spec>;

    using Operands = typename Spec::Operands;

    struct Shared {
        float scores[SegmentSummary::SIZE];
    };

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens * Scores::SEGMENTS; }

    // Returns SegmentSummary::ONE * exp(x) for x <= 0, within 0.3%. That is ample for draft probabilities, and it
    // vectorizes on a CPU.
    static LUCE_INLINE int fixed_exp(float x) {
        float power = maximum(x * 1.442695f + 20.f, -1.f) + 127.f;
        int whole = int(power);
        float fraction = power - whole;
        return int(bits_as<float>(whole << 23) * (1.f + fraction * (0.6565f + 0.3435f * fraction)));
    }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int item) {
        int token = item / Scores::SEGMENTS;
        int segment = item % Scores::SEGMENTS;
        float* scores = group.shared.scores;
        // An integer max vectorizes on a CPU, where that of floats does not.
        uint32_t max_key = 0;
        Scores::for_each_index(group, segment, [&](int i) {
            scores[i] = Scores::at(group, operands, token, segment * SegmentSummary::SIZE + i);
            max_key = maximum(max_key, to_sort_key(scores[i]));
        });
        float max_score = from_sort_key(group.reduce_max(max_key));
        // No barrier is needed, because each thread reads only the scores that it wrote.
        uint32_t mass = 0;
        Scores::for_each_index(group, segment, [&](int i) { mass += fixed_exp(scores[i] - max_score); });
        mass = group.reduce_sum(mass);
        if (group.is_leader()) operands.summaries[item] = {max_score, mass};
    }
};

}  // namespace portable
