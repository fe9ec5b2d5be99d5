// The first half of DeepSeek V4's indexer: scores one split of a token's entries, and keeps the best (entry_scan.h).
// Scores never leave shared memory, so the scratch memory does not grow with the context.
//
// Each back end has an IndexScorer<Spec>, which defines:
//
//   Queries                                    the queries in its own layout, and `weights`, for PADDED_HEADS heads
//   load(group, queries, staged, first_head)   takes STAGED_HEADS heads of floats, which lie SIZE + 1 apart
//   score(group, queries, count, row_of, emit) calls emit(i, score) once for each i < count, whose key is row_of(i)
//
// Work: a thread group takes one split of one token, in rounds of ROUND units.
#pragma once
#include "common/entry_scan.h"
#include "portable/row_transforms.h"
#include INDEX_SCORER

namespace portable {

template <class Spec>
struct ScanEntries {
    using Operands = typename Spec::Operands;
    using Rows = typename Spec::Rows;
    using Shape = typename Spec::Shape;
    using Scan = EntryScan<Shape>;
    using Scorer = IndexScorer<Spec>;
    static constexpr int SIZE = Rows::SIZE, STRIDE = SIZE + 1, PAIRS = Spec::Rotary::DIMS / 2;
    static constexpr int BLOCK_SIZE = Shape::BLOCK_SIZE, TOP_K = Shape::TOP_K;

    struct Shared {
        typename Scorer::Queries queries;
        Rotation rotations[PAIRS];
        union {
            float staged[Spec::STAGED_HEADS * STRIDE];
            TopK<TOP_K, Spec::ROUND> best;
        };
    };

    static LUCE_INLINE int items(const Counts& counts) { return Scan::items(counts.tokens); }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int item) {
        const int splits = Scan::splits(group.batch.counts.tokens), token = item / splits;
        if (token >= group.batch.counts.tokens) return;
        const TokenPath path(group.batch, token);
        const Scan scan(path, splits);
        const int start = item % splits * scan.split_units, end = minimum(start + scan.split_units, scan.units);
        if (scan.keeps_all() || start >= end) return;
        load_queries(group, operands, token, path.position());

        auto& best = group.shared.best;
        int kept = 0;
        for (int first = start; first < end; first += Spec::ROUND) {
            const int count = minimum(Spec::ROUND, end - first);
            uint32_t* keys = best.keys + kept;
            auto index_of = [&](int i) { return Scan::index_of(operands.candidates, token, first + i); };
            if constexpr (BLOCK_SIZE == 1) {
                auto row_of = [&](int i) { return operands.keys.at(path, index_of(i)); };
                Scorer::score(group, group.shared.queries, count, row_of,
                              [&](int i, float score) { keys[i] = to_sort_key(score); });
            } else {
                // The newest block starts with a key that no score exceeds.
                group.for_each(count, [&](int i) { keys[i] = first + i == scan.units - 1 ? UINT32_MAX : 0; });
                group.sync();
                const int entries = minimum(count * BLOCK_SIZE, scan.entries - first * BLOCK_SIZE);
                auto row_of = [&](int i) { return operands.keys.at(path, first * BLOCK_SIZE + i); };
                Scorer::score(group, group.shared.queries, entries, row_of, [&](int i, float score) {
                    group.shared_max(keys[i / BLOCK_SIZE], minimum(to_sort_key(score), UINT32_MAX - 1));
                });
            }
            group.sync();
            kept = best.keep(group, kept, count, index_of);
        }
        uint64_t* results = operands.splits + size_t(item) * TOP_K;
        group.for_each(kept, [&](int i) { results[i] = uint64_t(best.keys[i]) << 32 | uint32_t(best.indices[i]); });
    }

    // The queries get the RoPE and the rounding of the keys. The padding has zeros. It ends with a barrier.
    template <class ThreadGroup>
    static GROUP_FUNCTION void load_queries(const ThreadGroup& group, const Operands& operands, int token,
                                            int position) {
        using Embedding = RotaryEmbedding<typename Spec::Rotary>;
        using Row = kv::Row<Rows>;
        constexpr int HEADS = Spec::STAGED_HEADS;
        Shared& shared = group.shared;
        group.for_each(PAIRS, [&](int pair) {
            shared.rotations[pair] = Embedding::rotation(position, Embedding::frequency(pair, nullptr));
        });
        group.for_each(Spec::PADDED_HEADS, [&](int head) {
            shared.queries.weights[head] = head < Spec::HEADS ? operands.head_weights.at(group, token, head) : 0;
        });
        for (int first = 0; first < Spec::PADDED_HEADS; first += HEADS) {
            group.template for_each<HEADS * SIZE>([&](int i) {
                const bool is_padding = Spec::PADDED_HEADS > Spec::HEADS && first + i / SIZE >= Spec::HEADS;
                shared.staged[i / SIZE * STRIDE + i % SIZE] =
                    is_padding ? 0 : operands.q.at(group, token, first * SIZE + i);
            });
            group.sync();
            group.for_each(HEADS * PAIRS, [&](int i) {
                float* rotated = shared.staged + i % HEADS * STRIDE + SIZE - 2 * PAIRS;
                Embedding::rotate(rotated, i / HEADS, shared.rotations[i / HEADS]);
            });
            group.sync();
            if constexpr (Rows::HADAMARD) hadamard<SIZE, HEADS, STRIDE>(group, shared.staged);
            if constexpr (Row::BLOCKS > 0) {
                group.for_each(HEADS * Row::BLOCKS, [&](int i) {
                    Row::round_block(shared.staged + i % HEADS * STRIDE + i / HEADS * Rows::BLOCK);
                });
                group.sync();
            }
            Scorer::load(group, shared.queries, shared.staged, first);
            group.sync();
        }
    }
};

}  // namespace portable
