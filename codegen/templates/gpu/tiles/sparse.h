// The tiles of KEYS keys that a run of rows attends to. Each [row][KV head] has a word with a bit for every BLOCK keys
// that it sees, and the last bit stands for all later keys. With BLOCK at 0, every row sees every tile.
#pragma once
#include "gpu/op.h"

template <int BLOCK, int KEYS, int KV_HEADS>
struct Sparse {
    static constexpr int PER_BLOCK = BLOCK ? BLOCK / KEYS : 1;
    const uint64_t* seen;
    int kv_head;
    uint64_t by_any = 0, by_all = ~uint64_t(0);

    // By every warp, before anything else.
    DEVICE void gather(int first_row, int last_row) {
        for (int row = first_row + lane_index(); row <= last_row; row += 32) by_any |= word(row), by_all &= word(row);
        UNROLL for (int mask = 1; mask < 32; mask *= 2) by_any |= shuffle_wide(by_any, mask), by_all &= shuffle_wide(by_all, mask);
    }

    DEVICE bool sees(int row, int key) const { return !BLOCK || word(row) >> block_of(key) & 1; }
    DEVICE bool all_see(int key) const { return !BLOCK || by_all >> block_of(key) & 1; }

    // How many of the tiles before this end are seen. The last is, being a row's own.
    DEVICE int tiles_below(int end) const {
        return ceil_div(end, KEYS) - (BLOCK ? (block_of(end - 1) - seen_below(block_of(end - 1))) * PER_BLOCK : 0);
    }

    // The number of the tile that is the nth of those seen.
    DEVICE int tile(int nth) const {
        if (!BLOCK) return nth;
        int block = 0;
        UNROLL for (int step = 32; step > 0; step /= 2) block += seen_below(block + step) <= nth / PER_BLOCK ? step : 0;
        return nth + (block - seen_below(block)) * PER_BLOCK;
    }

private:
    static DEVICE int block_of(int key) { return min(key / (PER_BLOCK * KEYS), 63); }
    DEVICE uint64_t word(int row) const { return seen[row * KV_HEADS + kv_head]; }
    DEVICE int seen_below(int block) const { return __popcll(by_any & ((uint64_t(1) << block) - 1)); }
};
