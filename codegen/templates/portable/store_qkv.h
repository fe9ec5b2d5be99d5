// Stores a chunk's queries, keys and values for a vision encoder's attention (encoder_caches.h).
// On the way it applies RMSNorm to each head whose EPS is above 0, and then two-dimensional RoPE, if ROPE_BASE is.
// A thread group takes one patch, and a thread one pair of dimensions at a time.
#pragma once
#include <type_traits>

#include "portable/encoder_caches.h"

struct Float16;

namespace portable {

template <class Spec>
struct StoreQkv {
    using Operands = typename Spec::Operands;
    using Caches = EncoderCaches<Spec>;
    using Element = std::conditional_t<Spec::IN_FP16, Float16, float>;
    static constexpr int HEADS = Spec::HEADS, DIM = Spec::HEAD_DIM, PAIRS = DIM / 2, AXIS_PAIRS = DIM / 4;
    static constexpr bool HAS_ROPE = Spec::ROPE_BASE > 0, SPLIT_HEAD = Spec::RopeLayout::SPLIT_HEAD;
    enum Part { QUERY, KEY, VALUE };

    struct Shared {
        float cosines[PAIRS], sines[PAIRS], inverse_rms[3][HEADS];
    };

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int token) {
        const int patch = index_in_image(group, token);
        if constexpr (HAS_ROPE) tabulate_rotations(group, PatchPosition(operands.grid, patch));
        if constexpr (Spec::Q_EPS > 0) measure_heads<QUERY>(group, operands.q, token, Spec::Q_EPS);
        if constexpr (Spec::K_EPS > 0) measure_heads<KEY>(group, operands.k, token, Spec::K_EPS);
        if constexpr (Spec::V_EPS > 0) measure_heads<VALUE>(group, operands.v, token, Spec::V_EPS);
        group.sync();
        Element *queries = reinterpret_cast<Element*>(operands.queries), *kv = reinterpret_cast<Element*>(operands.kv);
        store<QUERY, (Spec::Q_EPS > 0), Spec::HAS_Q_WEIGHT>(group, operands.q, operands.q_weight, token,
                                                            queries + Caches::query(patch, 0));
        store<KEY, (Spec::K_EPS > 0), Spec::HAS_K_WEIGHT>(group, operands.k, operands.k_weight, token,
                                                          kv + Caches::key(patch, 0));
        store<VALUE, (Spec::V_EPS > 0), Spec::HAS_V_WEIGHT>(group, operands.v, operands.v_weight, token,
                                                            kv + Caches::value(patch, 0));
    }

private:
    // The first half of the pairs follow one axis, and the second half the other.
    template <class ThreadGroup>
    static GROUP_FUNCTION void tabulate_rotations(const ThreadGroup& group, PatchPosition position) {
        group.for_each(PAIRS, [&](int pair) {
            const int coordinate = (pair < AXIS_PAIRS) == SPLIT_HEAD ? position.column : position.row;
            const float angle = coordinate * powf(Spec::ROPE_BASE, -float(pair % AXIS_PAIRS) / AXIS_PAIRS);
            group.shared.cosines[pair] = cosf(angle);
            group.shared.sines[pair] = sinf(angle);
        });
    }

    template <Part PART, class ThreadGroup, class Source>
    static GROUP_FUNCTION void measure_heads(const ThreadGroup& group, const Source& x, int token, float eps) {
        group.for_each(HEADS, [&](int head) {
            float squares = 0;
            for (int dim = head * DIM; dim < (head + 1) * DIM; dim++)
                squares += x.at(group, token, dim) * x.at(group, token, dim);
            group.shared.inverse_rms[PART][head] = 1 / sqrtf(squares / DIM + eps);
        });
    }

    // `to` points to the patch's first head.
    template <Part PART, bool IS_NORMED, bool HAS_WEIGHT, class ThreadGroup, class Source>
    static GROUP_FUNCTION void store(const ThreadGroup& group, const Source& x, const float* weight, int token,
                                     Element* __restrict to) {
        group.template for_each<HEADS * PAIRS>([&](int index) {
            const int head = index / PAIRS, pair = index % PAIRS;
            const int first = SPLIT_HEAD ? pair + pair / AXIS_PAIRS * AXIS_PAIRS : pair;
            const int second = first + (SPLIT_HEAD ? AXIS_PAIRS : PAIRS);
            auto normed = [&](int dim) {
                const float scale = IS_NORMED ? group.shared.inverse_rms[PART][head] : 1;
                return x.at(group, token, head * DIM + dim) * scale * (HAS_WEIGHT ? weight[dim] : 1);
            };
            const float a = normed(first), b = normed(second);
            Element* row = to + (PART == QUERY ? Caches::query(0, head) : Caches::page(0, head));
            if constexpr (HAS_ROPE && PART != VALUE) {
                const float cosine = group.shared.cosines[pair], sine = group.shared.sines[pair];
                row[first] = a * cosine - b * sine;
                row[second] = a * sine + b * cosine;
            } else {
                row[first] = a;
                row[second] = b;
            }
        });
    }
};

}  // namespace portable
