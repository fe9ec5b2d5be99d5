// Flash-decoding's split-KV: how a token's keys are divided among thread blocks, and their partial results.
//
// Split s takes KV tiles s, s + splits, s + 2 splits and so on, whatever the context's length. With all SPLITS splits,
// the first tiles are dealt in runs of RUN_TILES instead, so that a short context has few partial results.
// Up to SPLIT_TOKENS tokens the number of splits is fixed, so a token's result does not depend on its batch.
//
// With EXACT_TREES, such a pass has one more partial result for each token: its tail. The tail is the tiles that hold
// the token's last SPLIT_TOKENS keys, so it has all of a tree node's ancestors. A block of its own gathers those into
// the order that they would have in a chain, which makes a node's result that of plain decoding, to the bit.
//
// Layout: for each [token][head][slot] there is a normalized output in fp16, and its base-2 LSE.
// The tail comes first, and then the splits.
#pragma once
#include "common/pages.h"
#include "gpu/op.h"

template <class KvSplit>
struct SplitKv {
    static constexpr int TILE_TOKENS = KvSplit::TILE_TOKENS;
    // In a larger pass, a split of fewer keys than this would cost more in partial results than it saves.
    static constexpr int MIN_SPLIT_KEYS = 256;

    uint16_t* partial_out;
    float* lse;

    static LUCE_INLINE bool is_small(const Counts& bound) { return bound.tokens <= KvSplit::SPLIT_TOKENS; }
    static LUCE_INLINE bool has_tail(const Counts& bound) { return KvSplit::EXACT_TREES && is_small(bound); }
    static LUCE_INLINE int slots(const Counts& bound) { return has_tail(bound) + max_splits(bound); }

    static LUCE_INLINE int max_splits(const Counts& bound) {
        if (is_small(bound)) return KvSplit::SPLITS;
        int fitting = KvSplit::PREFILL_PARTIALS / bound.tokens;
        return fitting < 1 ? 1 : fitting < KvSplit::SPLITS ? fitting : KvSplit::SPLITS;
    }

    static DEVICE int splits(const Counts& bound, const luce_sequence& sequence) {
        if (is_small(bound)) return KvSplit::SPLITS;
        int keys = sequence.cached + sequence.token_count;
        return min(max_splits(bound), ceil_div(keys, max(bound.tokens, MIN_SPLIT_KEYS)));
    }

    // A split's turns are s, s + splits, s + 2 splits and so on. This returns the tile that it takes at a turn.
    static DEVICE int tile_at(unsigned turn, int splits) {
        constexpr unsigned SPLITS = KvSplit::SPLITS, RUN = KvSplit::RUN_TILES;
        return splits == SPLITS && turn < SPLITS * RUN ? turn % SPLITS * RUN + turn / SPLITS : turn;
    }

    // Counts a split's tiles among the first `tiles`.
    static DEVICE int tiles_of(int split, int splits, int tiles) {
        constexpr int RUN = KvSplit::RUN_TILES;
        if (splits == KvSplit::SPLITS && tiles < splits * RUN) return min(max(tiles - split * RUN, 0), RUN);
        return ceil_div(tiles - split, splits);
    }

    // Returns the cache index that a token would have in a chain of its ancestors.
    static DEVICE int logical_index(const luce_sequence& sequence, const luce_token& token) {
        return token.position - sequence.skipped;
    }

    // Returns how far beyond itself a node sees.
    static DEVICE int lookahead(const luce_sequence& sequence, int node) {
        return KvSplit::BIDIRECTIONAL_IMAGES ? image_tokens_after(sequence, node) : 0;
    }

    // `index` is the logical index of the last key that a token sees.
    static DEVICE int tail_start(int index) {
        return max(index + 1 - KvSplit::SPLIT_TOKENS, 0) / TILE_TOKENS * TILE_TOKENS;
    }

    // Returns the end of the keys that the splits give to a node. Its logical index is at most cached + node.
    static DEVICE int key_end(const Counts& bound, const luce_sequence& sequence, int node, int logical_index) {
        const int ahead = lookahead(sequence, node);
        if (has_tail(bound)) return tail_start(logical_index + ahead);
        return sequence.cached + (KvSplit::CAUSAL ? node + 1 + ahead : sequence.token_count);
    }

    // Returns how many of a token's slots hold a result.
    static DEVICE int used_slots(const Counts& bound, const luce_sequence& sequence, const luce_token& token) {
        int keys = key_end(bound, sequence, token.node, logical_index(sequence, token));
        int all = splits(bound, sequence), run = all == KvSplit::SPLITS ? KvSplit::RUN_TILES : 1;
        return has_tail(bound) + min(all, ceil_div(ceil_div(keys, TILE_TOKENS), run));
    }
};
