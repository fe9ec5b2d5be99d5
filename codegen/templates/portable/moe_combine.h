// The MoE combine: sums a token's expert outputs with their routing weights, and adds the gated shared expert.
// Either side may pass through an RMSNorm first. It also clears the next layer's dispatch table, which saves a launch.
//
// A peer (common/expert_link.h) returns each expert's output on its own, so the sum has the same order with or without
// one. The experts that it computed are those with a null pointer in `matrices`.
//
// Layout: x is [token][TOP_K][WIDTH], and `routes` is [token][TOP_K].
// Work: a thread group takes one segment of a token. With a norm it takes the whole token, which the norm needs.
#pragma once
#include "common/routing.h"
#include "common/work.h"

namespace portable {

template <class Spec>
struct MoeCombine {
    using Operands = typename Spec::Operands;
    struct Shared {};
    static constexpr int WIDTH = Spec::WIDTH;
    static constexpr int TOP_K = Spec::TOP_K;
    static constexpr bool HAS_NORM = Spec::HAS_ROUTED_NORM || Spec::HAS_SHARED_NORM;
    static constexpr int SEGMENT = HAS_NORM ? WIDTH : 256;
    static constexpr int SEGMENTS = ceil_div(WIDTH, SEGMENT);

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens * SEGMENTS; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int item) {
        int token = item / SEGMENTS;
        int first = item % SEGMENTS * SEGMENT;
        float* __restrict out = operands.out + size_t(token) * WIDTH + first;
        float weights[TOP_K];
        for (int choice = 0; choice < TOP_K; choice++) weights[choice] = operands.routes[token * TOP_K + choice].weight;
        bool on_peer[TOP_K] = {};
        if constexpr (Spec::HAS_PEER)
            for (int choice = 0; choice < TOP_K; choice++)
                on_peer[choice] = !operands.matrices[operands.routes[token * TOP_K + choice].expert];
        float gate = 1;
        if constexpr (Spec::HAS_SHARED_GATE) gate = logistic(operands.shared_gate.at(group, token, 0));
        auto shared_at = [&](int i) { return gate * shared_expert(group, operands, token, first + i); };

        float shared_squares = 0;
        float routed_squares = 0;
        group.for_each(minimum(SEGMENT, WIDTH - first), [&](int i) {
            float shared = shared_at(i);
            float routed = 0;
            for (int choice = 0; choice < TOP_K; choice++)
                routed += weights[choice] * expert_output(group, operands, token, choice, first + i, on_peer[choice]);
            out[i] = HAS_NORM ? routed : shared + routed;
            shared_squares += shared * shared;
            routed_squares += routed * routed;
        });
        if constexpr (HAS_NORM) {
            float shared_scale = 1 / sqrtf(group.reduce_sum(shared_squares) / WIDTH + Spec::EPS);
            float routed_scale = 1 / sqrtf(group.reduce_sum(routed_squares) / WIDTH + Spec::EPS);
            group.for_each(WIDTH, [&](int i) {
                float shared = shared_at(i);
                float routed = out[i];
                if (Spec::HAS_SHARED_NORM) shared = shared * shared_scale * operands.shared_norm[i];
                if (Spec::HAS_ROUTED_NORM) routed = routed * routed_scale * operands.routed_norm[i];
                out[i] = shared + routed;
            });
        }
        if constexpr (Spec::NEXT_COUNTS > 0) {
            if (item == 0) group.for_each(Spec::NEXT_COUNTS, [&](int i) { operands.next_counts[i] = 0; });
        }
    }

    template <class ThreadGroup>
    static GROUP_FUNCTION float expert_output(const ThreadGroup& group, const Operands& operands, int token, int choice,
                                              int column, bool on_peer) {
        // One load from a selected address, so that a GPU has all of a token's reads of host memory in flight at once.
        if constexpr (Spec::HAS_PEER)
            return (on_peer ? operands.peer_x : operands.own_x)[size_t(token * TOP_K + choice) * WIDTH + column];
        else return operands.x.at(group, token, choice * WIDTH + column);
    }

    template <class ThreadGroup>
    static GROUP_FUNCTION float shared_expert(const ThreadGroup& group, const Operands& operands, int token, int column) {
        if constexpr (Spec::HAS_SHARED_EXPERT) return operands.shared_expert.at(group, token, column);
        else return 0;
    }
};

}  // namespace portable
