// How the indexer divides a token's entries among thread groups (portable/scan_entries.h, portable/select_entries.h).
//
// A unit is what the indexer ranks: an entry, a block of BLOCK_SIZE entries, or an entry of a candidate block.
// Each split takes consecutive units, and keeps its own TOP_K best. A top-k is exact however it is divided,
// so the number of splits may follow the size of the pass.
//
// Layout: the splits' results are [token][split][TOP_K], each with its key above its index in 64 bits.
#pragma once
#include "common/row_cache.h"
#include "common/top_k.h"

// Shape is a ScanShape (codegen/lowering/indexer.py).
template <class Shape>
struct EntryScan {
    int entries, units, split_units;

    static LUCE_INLINE int splits(int tokens) { return minimum(maximum(Shape::GROUPS / tokens, 1), Shape::MAX_SPLITS); }
    // This is at least tokens * splits(tokens), and never falls as the tokens grow.
    static LUCE_INLINE int items(int tokens) {
        return maximum(tokens, minimum(tokens * Shape::MAX_SPLITS, Shape::GROUPS));
    }

    LUCE_INLINE EntryScan(const TokenPath& path, int splits) : entries((path.position() + 1) / Shape::RATIO) {
        units = ceil_div(entries, Shape::BLOCK_SIZE);
        if constexpr (Shape::CANDIDATES > 0) {
            // The last candidate is the newest block, and the only one that may be incomplete.
            const int dropped = ceil_div(entries, Shape::CANDIDATE_SIZE) - Shape::CANDIDATES;
            units -= maximum(dropped, 0) * Shape::CANDIDATE_SIZE;
        }
        split_units = round_up(maximum(ceil_div(units, splits), 1), Shape::SPLIT_STEP);
    }

    LUCE_INLINE bool keeps_all() const { return units <= Shape::TOP_K; }

    // Returns what the result lists for a unit: an entry, or with a BLOCK_SIZE a block.
    static LUCE_INLINE int index_of(const int32_t* candidates, int token, int unit) {
        constexpr int SIZE = Shape::CANDIDATE_SIZE;
        if constexpr (Shape::CANDIDATES == 0) return unit;
        else return candidates[size_t(token) * Shape::CANDIDATES + unit / SIZE] * SIZE + unit % SIZE;
    }
};
