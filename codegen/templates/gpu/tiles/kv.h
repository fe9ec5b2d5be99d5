// One layer's cache of keys and values: [page][keys, values][KV_HEADS][PAGE_TOKENS][HEAD_DIM] halves.
#pragma once
#include "gpu/op.h"

// Heads gives HEADS, KV_HEADS, HEAD_DIM and GATED.
template <class Heads>
struct KvCache {
    // A token's heads, counting those of its keys and then those of its values.
    static constexpr int PLANES = 2 * Heads::KV_HEADS;
    // From a key to its value, in halves.
    static constexpr int VALUES_AT = Heads::KV_HEADS * PAGE_TOKENS * Heads::HEAD_DIM;
    uint16_t* halves;

    DEVICE uint16_t* at(const Pass& pass, const luce_sequence& sequence, int plane, int index) const {
        size_t page = pass.pages[sequence.first_page + index / PAGE_TOKENS];
        return halves + ((page * PLANES + plane) * PAGE_TOKENS + index % PAGE_TOKENS) * Heads::HEAD_DIM;
    }
};

// Attention's results before they are merged: for [row][head][split], the weighted mean of that split's values as
// halves, and the base-2 logarithm of the weights' sum. Split s has key tiles s, s + splits, s + 2 splits and so on.
// Up to SPLIT_ROWS rows the number of splits is fixed, so a row's result does not depend on the rows beside it.
template <class Splitting>
struct Splits {
    static constexpr int KEYS = 32;
    uint16_t* means;
    float* log_weights;

    // The end of the keys that a node of this sequence may see.
    static DEVICE int keys_of(const luce_sequence& sequence, int node) { return sequence.cached + (Splitting::CAUSAL ? node + 1 : sequence.rows); }

    static LUCE_INLINE int count(const Counts& bound) {
        if (bound.rows <= Splitting::SPLIT_ROWS) return Splitting::SPLITS;
        int fewer = Splitting::SPLITS * Splitting::SPLIT_ROWS / (2 * bound.rows);
        return fewer > 1 ? fewer : 1;
    }
};
