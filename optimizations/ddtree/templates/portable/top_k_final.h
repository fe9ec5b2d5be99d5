// The second pass of the drafter's top-k: fills a position's Candidates (candidates.h), with log-probabilities that are
// normalized over the whole vocabulary.
//
// With Spec::FEEDS it finds only the argmax, and makes that the input token of the block's next position.
// With Spec::CHAINED the scores are conditioned on the previous position's best token, so its other candidates get no
// children.
//
// The top scores lie in the CANDIDATES segments with the highest maxima, and the lowest of those maxima bounds them.
// The few scores that reach this bound are compacted into a list, and ranked by counting.
//
// Work: a thread group takes one position.
#pragma once
#include "portable/candidates.h"

namespace portable {

template <class Spec>
struct TopKFinal {
    using Scores = DraftScores<Spec>;

    using Operands = typename Spec::Operands;

    static constexpr int MAX_LISTED = 256;
    static constexpr int TOP_SEGMENTS = Scores::SEGMENTS < CANDIDATES ? Scores::SEGMENTS : CANDIDATES;
    // A thread loads this many scores of a segment at once, STRIDE apart.
    static constexpr int BATCH = 16, STRIDE = SegmentSummary::SIZE / BATCH;

    // Each array holds ScoredIndex values, with 0 for none. A segment has its maximum and its last token id.
    struct Shared {
        uint64_t segments[Scores::SEGMENTS], top_segments[CANDIDATES];
        uint64_t listed[MAX_LISTED], top[CANDIDATES];
        int32_t listed_count;
    };

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens; }

    // `target_ids` maps the drafter's vocabulary to the target's. It comes from a file, so its values are clamped.
    static LUCE_INLINE int token_id_of(const Operands& operands, uint64_t packed) {
        int token_id = minimum(unsigned(ScoredIndex::index(packed)), Scores::VOCAB_SIZE - 1u);
        return Spec::HAS_TARGET_IDS ? minimum(unsigned(operands.target_ids[token_id]), VOCAB - 1u) : token_id;
    }

    static LUCE_INLINE int segment_of(uint64_t packed) { return ScoredIndex::index(packed) / SegmentSummary::SIZE; }

    // Writes the CANDIDATES highest of the values, which are distinct, to `top` in descending order.
    template <int MAX_COUNT, class ThreadGroup>
    static GROUP_FUNCTION void select_top(const ThreadGroup& group, const uint64_t (&values)[MAX_COUNT], int count,
                                          uint64_t* top) {
        group.sync();
        group.template for_each<(MAX_COUNT > CANDIDATES ? MAX_COUNT : CANDIDATES)>([&](int i) {
            if (i >= maximum(count, CANDIDATES)) return;
            const uint64_t value = i < count ? values[i] : 0;
            int rank = maximum(0, i - count);
            for (int other = 0; other < count; other++) rank += values[other] > value;
            if (rank < CANDIDATES) top[rank] = value;
        });
        group.sync();
    }

    // Lists the top segments' scores that reach `bound`, as far as they fit, and returns how many there are.
    template <class ThreadGroup>
    static GROUP_FUNCTION int list_scores(const ThreadGroup& group, const Operands& operands, int token,
                                          uint64_t bound) {
        Shared& shared = group.shared;
        if (group.is_leader()) shared.listed_count = 0;
        group.sync();
        const float min_score = ScoredIndex::score(bound);
        group.template for_each<TOP_SEGMENTS * STRIDE>([&](int task) {
            const int first = segment_of(shared.top_segments[task / STRIDE]) * SegmentSummary::SIZE + task % STRIDE;
            float scores[BATCH];
            for (int i = 0; i < BATCH; i++)
                scores[i] = Scores::at(group, operands, token, minimum(first + i * STRIDE, Scores::VOCAB_SIZE - 1));
            for (int i = 0; i < BATCH; i++) {
                if (scores[i] < min_score) continue;
                const uint64_t packed = ScoredIndex::pack(scores[i], first + i * STRIDE);
                if (packed < bound || first + i * STRIDE >= Scores::VOCAB_SIZE) continue;
                if (int at = group.atomic_increment(shared.listed_count); at < MAX_LISTED) shared.listed[at] = packed;
            }
        });
        group.sync();
        return shared.listed_count;
    }

    template <class ThreadGroup>
    static GROUP_FUNCTION uint64_t best_in(const ThreadGroup& group, const Operands& operands, int token, int segment) {
        uint64_t best = 0;
        Scores::for_each_index(group, segment, [&](int i) {
            const int token_id = segment * SegmentSummary::SIZE + i;
            best = maximum(best, ScoredIndex::pack(Scores::at(group, operands, token, token_id), token_id));
        });
        return group.reduce_max(best);
    }

    template <class ThreadGroup>
    static GROUP_FUNCTION void feed(const ThreadGroup& group, int token, int token_id) {
        luce_token* tokens = group.batch.tokens;
        if (!group.is_leader() || tokens[token].node + 1 == group.batch.sequences[tokens[token].sequence].token_count)
            return;
        // If the root's position proposes no token, the root itself precedes the next position.
        tokens[token + 1].id = Spec::SHIFTED || tokens[token].node > 0 ? token_id : tokens[token].id;
    }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int token) {
        Shared& shared = group.shared;
        const SegmentSummary* summaries = operands.summaries + token * Scores::SEGMENTS;
        uint64_t best = 0;
        group.template for_each<Scores::SEGMENTS>([&](int i) {
            shared.segments[i] = ScoredIndex::pack(summaries[i].max_score, (i + 1) * SegmentSummary::SIZE - 1);
            best = maximum(best, shared.segments[i]);
        });
        best = group.reduce_max(best);
        if constexpr (Spec::FEEDS)
            return feed(group, token, token_id_of(operands, best_in(group, operands, token, segment_of(best))));

        float max_score = ScoredIndex::score(best), mass = 0;
        group.template for_each<Scores::SEGMENTS>(
            [&](int i) { mass += summaries[i].mass * expf(summaries[i].max_score - max_score); });
        float log_total = max_score + logf(group.reduce_sum(mass) / SegmentSummary::ONE);

        select_top(group, shared.segments, Scores::SEGMENTS, shared.top_segments);
        // If the list overflows, the scores that did fit give a higher bound for another round.
        for (uint64_t bound = shared.top_segments[CANDIDATES - 1];; bound = shared.top[CANDIDATES - 1]) {
            const int count = list_scores(group, operands, token, bound);
            select_top(group, shared.listed, minimum(count, MAX_LISTED), shared.top);
            if (count <= MAX_LISTED) break;
        }

        Candidates& out = operands.candidates[token];
        group.template for_each<CANDIDATES * CANDIDATES>([&](int i) {
            const int previous = i / CANDIDATES, candidate = i % CANDIDATES;
            const uint64_t packed = shared.top[candidate];
            if (previous == 0) out.token_ids[candidate] = token_id_of(operands, packed);
            const bool is_possible = packed && !(Spec::CHAINED && previous);
            out.edges[previous][candidate] = is_possible ? ScoredIndex::score(packed) - log_total : -INFINITY;
        });
    }
};

}  // namespace portable
