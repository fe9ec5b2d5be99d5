// One layer's cache: [page][keys, values][KV_HEADS][tile], where a tile holds one head of KEYS tokens (sheets.h).
#pragma once
#include "common/pages.h"
#include "gpu/tiles/sheets.h"

// Heads gives HEADS, KV_HEADS, HEAD_DIM, GATED, TILE_KEYS, RING, and the types Key and Value.
template <class Heads>
struct KvCache {
    // A token's heads, counting those of its keys and then those of its values.
    static constexpr int PLANES = 2 * Heads::KV_HEADS, KEYS = Heads::TILE_KEYS, TILES = PAGE_TOKENS / KEYS;
    using Keys = Sheet<typename Heads::Key, Heads::HEAD_DIM, KEYS>;
    using Values = Sheet<typename Heads::Value, Heads::HEAD_DIM, KEYS>;
    static constexpr int VALUES_AT = Heads::KV_HEADS * TILES * Keys::BYTES, PAGE_BYTES = VALUES_AT + Heads::KV_HEADS * TILES * Values::BYTES;
    uint8_t* bytes;

    // The tile that has the token at this index of the sequence's cache.
    DEVICE uint8_t* tile(const Pass& pass, const luce_sequence& sequence, bool of_values, int kv_head, int index) const {
        size_t page = page_of<Heads::RING>(pass.pages, sequence, index);
        int within = kv_head * TILES + unsigned(index) % PAGE_TOKENS / KEYS;
        return bytes + page * PAGE_BYTES + (of_values ? VALUES_AT + within * Values::BYTES : within * Keys::BYTES);
    }
};

// Attention's results before they are merged: for [row][head][split], the weighted mean of that split's values as
// halves, and the base-2 logarithm of the weights' sum. Split s has key tiles s, s + splits, s + 2 splits and so on.
// Up to SPLIT_ROWS rows the number of splits is fixed, so a row's result does not depend on the rows beside it.
template <class Splitting>
struct Splits {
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
