// What a row of DeepSeek V4's caches passes before it is stored. The indexer's queries pass the same.
#pragma once
#include "common/row_cache.h"
#include "common/work.h"

namespace portable {

// The fast Walsh-Hadamard transform of COUNT rows that lie STRIDE apart. It starts and ends after a barrier.
template <int SIZE, int COUNT, int STRIDE, class ThreadGroup>
GROUP_FUNCTION void hadamard(const ThreadGroup& group, float* rows) {
    for (int half = 1; half < SIZE; half *= 2) {
        const float scale = 2 * half == SIZE ? 1 / sqrtf(SIZE) : 1.f;
        group.for_each(COUNT * SIZE / 2, [&](int i) {
            const int pair = i / COUNT, within = pair & (half - 1);
            float* first = rows + i % COUNT * STRIDE + 2 * (pair - within) + within;
            const float a = first[0], b = first[half];
            first[0] = (a + b) * scale;
            first[half] = (a - b) * scale;
        });
        group.sync();
    }
}

// Applies RMSNorm, RoPE and the cache's format to `values`, and stores them as one row.
template <class Spec>
struct RowWriter {
    using Rows = typename Spec::Rows;
    using Row = kv::Row<Rows>;
    static constexpr int SIZE = Rows::SIZE, FIRST_ROTATED = SIZE - Spec::Rotary::DIMS;
    // The squares are summed in so many parts, whatever the size of the group.
    static constexpr int PARTS = 32;

    float values[SIZE], squares[PARTS];
    uint8_t scales[SIZE / 8];

    // The whole group calls it, once it has filled `values`.
    template <class ThreadGroup>
    GROUP_FUNCTION void store(const ThreadGroup& group, const typename Spec::Operands& operands, const TokenPath& path,
                              int index) {
        using Embedding = RotaryEmbedding<typename Spec::Rotary>;
        uint8_t* row = operands.cache.at(path, index);
        const int position = index * Rows::RATIO;
        group.sync();
        const float scale = Spec::HAS_NORM ? inverse_rms(group) : 1.f;
        group.for_each(SIZE / 2, [&](int pair) {
            for (int i = 2 * pair; Spec::HAS_NORM && i < 2 * pair + 2; i++) values[i] *= scale * operands.norm[i];
            if (const int rotated = pair - FIRST_ROTATED / 2; rotated >= 0) {
                const Rotation rotation = Embedding::rotation(position, Embedding::frequency(rotated, nullptr));
                Embedding::rotate(values + FIRST_ROTATED, rotated, rotation);
            }
        });
        group.sync();
        if constexpr (Rows::HADAMARD) hadamard<SIZE, 1, SIZE>(group, values);
        if constexpr (Row::BLOCKS > 0) {
            group.for_each(Row::BLOCKS, [&](int i) { scales[i] = Row::choose_scale(values + i * Rows::BLOCK); });
            group.sync();
        }
        group.for_each(SIZE / 2, [&](int pair) { Row::store_pair(row, values, scales, 2 * pair); });
        group.sync();
    }

    template <class ThreadGroup>
    GROUP_FUNCTION float inverse_rms(const ThreadGroup& group) {
        group.for_each(PARTS, [&](int part) {
            float sum = 0;
            for (int i = 0; i < SIZE / PARTS; i++) sum = fmaf(values[i * PARTS + part], values[i * PARTS + part], sum);
            squares[part] = sum;
        });
        group.sync();
        float total = 0;
        for (int part = 0; part < PARTS; part++) total += squares[part];
        return 1 / sqrtf(total / SIZE + Spec::NORM_EPS);
    }
};

}  // namespace portable
