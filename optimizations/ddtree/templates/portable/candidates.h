// The candidate tokens from which a draft tree is built, and the drafter's scores from which they are selected.
#pragma once
#include "common/work.h"
#include "model.h"

namespace portable {

constexpr int CANDIDATES = 16;

// The top tokens for one position of a draft block, in descending order. edges[a][b] is the log-probability of
// candidate b after candidate a of the previous position. The block's root counts as candidate 0.
struct Candidates {
    int32_t token_ids[CANDIDATES];
    float edges[CANDIDATES][CANDIDATES];
};

// The summary of one segment of a position's scores: their maximum, and the sum of exp(score - maximum) in fixed point.
struct alignas(8) SegmentSummary {
    static constexpr int SIZE = 1024;
    static constexpr float ONE = 1 << 20;
    float max_score;
    uint32_t mass;
};

// A position's scores: its logits, plus a bias if Spec::HAS_BIAS.
template <class Spec>
struct DraftScores {
    static constexpr int VOCAB_SIZE = Spec::Logits::WIDTH;
    static constexpr int SEGMENTS = ceil_div(VOCAB_SIZE, SegmentSummary::SIZE);

    template <class ThreadGroup>
    static GROUP_FUNCTION float at(const ThreadGroup& group, const typename Spec::Operands& operands, int token,
                                   int token_id) {
        float score = operands.logits.at(group, token, token_id);
        if constexpr (Spec::HAS_BIAS) score += operands.bias.at(group, token, token_id);
        return score;
    }

    // Calls visit(i) for each index within a segment.
    template <class ThreadGroup, class Visit>
    static GROUP_FUNCTION void for_each_index(const ThreadGroup& group, int segment, Visit visit) {
        if (segment < VOCAB_SIZE / SegmentSummary::SIZE) group.template for_each<SegmentSummary::SIZE>(visit);
        else group.template for_each<VOCAB_SIZE % SegmentSummary::SIZE>(visit);
    }
};

}  // namespace portable
