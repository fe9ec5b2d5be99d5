// Engram's gated addition to the residual streams (models/ops/engram.py).
//
// Layout: `kv` has a key for each stream, and then the value. Any columns after the streams of `x` are copied.
// Work: a thread group takes one stream of one token. One pass sums both norms and the dot product.
#pragma once
#include "common/work.h"

namespace portable {

template <class Spec>
struct EngramGate {
    using Operands = typename Spec::Operands;
    struct Shared {};
    static constexpr int COUNT = Spec::Streams::COUNT, SIZE = Spec::Streams::SIZE, COLUMNS = COUNT * SIZE;

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens * COUNT; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int item) {
        const int token = item / COUNT, first = item % COUNT * SIZE;
        float x_squares = 0, key_squares = 0, dot = 0;
        group.for_each_summand(SIZE, [&](int i) {
            float x = operands.x.at(group, token, first + i), key = operands.kv.at(group, token, first + i);
            float weight = operands.weight[first + i] * (Spec::HAS_KEY_WEIGHT ? operands.key_weight[first + i] : 1);
            x_squares += x * x;
            key_squares += key * key;
            dot += x * key * weight;
        });
        float x_rms = sqrtf(group.reduce_sum(x_squares) / SIZE + Spec::EPS);
        float key_rms = sqrtf(group.reduce_sum(key_squares) / SIZE + Spec::EPS);
        float match = group.reduce_sum(dot) / x_rms / key_rms / sqrtf(SIZE);
        float root = sqrtf(maximum(fabsf(match), 1e-6f));
        float gate = logistic(match < 0 ? -root : root);

        float* out = operands.out + size_t(token) * Spec::WIDTH;
        group.for_each(SIZE, [&](int i) {
            out[first + i] = operands.x.at(group, token, first + i) + gate * operands.kv.at(group, token, COLUMNS + i);
        });
        if (first == 0)
            group.for_each(Spec::WIDTH - COLUMNS,
                           [&](int i) { out[COLUMNS + i] = operands.x.at(group, token, COLUMNS + i); });
    }
};

}  // namespace portable
