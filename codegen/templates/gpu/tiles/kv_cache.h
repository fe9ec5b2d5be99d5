// One layer's paged KV cache, as [page][K, V][KV_HEADS][tile]. A tile is one head of TILE_TOKENS tokens (kv_tiles.h).
// Latent attention has no V tiles: a value is the first LATENT_VALUE_DIM dimensions of its key.
#pragma once
#include "common/pages.h"
#include "gpu/tiles/kv_tiles.h"

// Heads gives HEADS, KV_HEADS, HEAD_DIM, TILE_TOKENS, RING_PAGES, FP16_ACCUMULATORS, LATENT_VALUE_DIM, Key and Value.
template <class Heads>
struct KvCache {
    static constexpr bool IS_LATENT = Heads::LATENT_VALUE_DIM > 0;
    static constexpr int VALUE_DIM = IS_LATENT ? Heads::LATENT_VALUE_DIM : Heads::HEAD_DIM;
    // PLANES counts a token's K heads and then its V heads.
    static constexpr int PLANES = (IS_LATENT ? 1 : 2) * Heads::KV_HEADS;
    static constexpr int TILE_TOKENS = Heads::TILE_TOKENS;
    static constexpr int TILES = PAGE_TOKENS / TILE_TOKENS;
    // Where attention sums a tile's values in fp16, they saturate early enough that the sum cannot overflow.
    static constexpr int MAX_VALUE = Heads::FP16_ACCUMULATORS ? 65000 / TILE_TOKENS : 65000;
    using Keys = KvTile<typename Heads::Key, Heads::HEAD_DIM, TILE_TOKENS, IS_LATENT ? MAX_VALUE : 65000>;
    using Values = KvTile<typename Heads::Value, Heads::HEAD_DIM, TILE_TOKENS, MAX_VALUE>;
    static constexpr int VALUES_OFFSET = IS_LATENT ? 0 : Heads::KV_HEADS * TILES * Keys::BYTES;
    static constexpr int PAGE_BYTES = VALUES_OFFSET + Heads::KV_HEADS * TILES * Values::BYTES;
    uint8_t* base;

    static DEVICE int page(const Pass& pass, const luce_sequence& sequence, int index) {
        return page_number<Heads::RING_PAGES>(pass.pages, sequence, index);
    }

    DEVICE uint8_t* tile_in_page(const luce_sequence& sequence, int page, bool is_value, int kv_head, int index) const {
        int within = kv_head * TILES + unsigned(index) % PAGE_TOKENS / TILE_TOKENS;
        int offset = is_value ? VALUES_OFFSET + within * Values::BYTES : within * Keys::BYTES;
        return page_address<Heads::RING_PAGES, PAGE_BYTES>(base, sequence, page) + offset;
    }

    // Returns the tile that holds this cache index of the sequence.
    DEVICE uint8_t* tile(const Pass& pass, const luce_sequence& sequence, bool is_value, int kv_head, int index) const {
        return tile_in_page(sequence, page(pass, sequence, index), is_value, kv_head, index);
    }
};
