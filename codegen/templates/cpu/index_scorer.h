// The indexer's scores on the CPU (portable/scan_entries.h).
// Layout: the queries are [dimension][head], so SIMD lanes are heads, and a key's value is broadcast to them all.
#pragma once
#include "cpu/rows.h"

template <class Spec>
struct IndexScorer {
    static constexpr int SIZE = Spec::Rows::SIZE, HEADS = Spec::PADDED_HEADS, VECTORS = HEADS / LANES;

    struct Queries {
        alignas(64) float values[SIZE][HEADS];
        float weights[HEADS];
    };

    template <class ThreadGroup>
    static void load(const ThreadGroup&, Queries& queries, const float* staged, int first_head) {
        for (int head = 0; head < Spec::STAGED_HEADS; head++)
            for (int i = 0; i < SIZE; i++) queries.values[i][first_head + head] = staged[head * (SIZE + 1) + i];
    }

    template <class ThreadGroup, class RowOf, class Emit>
    static void score(const ThreadGroup&, const Queries& queries, int count, RowOf row_of, Emit emit) {
        for (int entry = 0; entry < count; entry++) {
            float key[SIZE];
            load_row<typename Spec::Rows>(row_of(entry), key);
            Floats dots[VECTORS] = {}, sum = {};
            for (int i = 0; i < SIZE; i++)
                UNROLL for (int v = 0; v < VECTORS; v++)
                    dots[v] = mul_add(::load<Floats>(queries.values[i] + v * LANES), splat(key[i]), dots[v]);
            UNROLL for (int v = 0; v < VECTORS; v++)
                sum = mul_add(max(dots[v], Floats{}), ::load<Floats>(queries.weights + v * LANES), sum);
            emit(entry, sum_of(sum));
        }
    }
};
