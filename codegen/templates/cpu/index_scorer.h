// The indexer's scores on the CPU (portable/scan_entries.h).
// Layout: the queries are [dimension][head], so SIMD lanes are heads, and a key's value is broadcast to them all.
#pragma once
#include "cpu/rows.h"

template <class Spec>
struct IndexScorer {
    static constexpr int SIZE = Spec::Rows::SIZE, HEADS = Spec::PADDED_HEADS, VECTORS = HEADS / LANES;
    // So many keys are scored together, since it takes eight accumulators to hide the latency of an FMA.
    static constexpr int KEYS = ceil_div(8, VECTORS);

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
        for (int first = 0; first < count; first += KEYS) {
            float keys[KEYS][SIZE];
            for (int k = 0; k < KEYS; k++)
                load_row<typename Spec::Rows>(row_of(minimum(first + k, count - 1)), keys[k]);
            Floats dots[KEYS][VECTORS] = {};
            for (int i = 0; i < SIZE; i++)
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    const Floats heads = ::load<Floats>(queries.values[i] + v * LANES);
                    UNROLL for (int k = 0; k < KEYS; k++) dots[k][v] = mul_add(heads, splat(keys[k][i]), dots[k][v]);
                }
            UNROLL for (int k = 0; k < KEYS; k++) {
                Floats sum = {};
                UNROLL for (int v = 0; v < VECTORS; v++)
                    sum = mul_add(max(dots[k][v], Floats{}), ::load<Floats>(queries.weights + v * LANES), sum);
                if (first + k < count) emit(first + k, sum_of(sum));
            }
        }
    }
};
