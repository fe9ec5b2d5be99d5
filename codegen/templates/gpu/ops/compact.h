// Commits a path's keys and values: moves them from their nodes' places in the cache to consecutive ones.
// A warp takes one head of a sequence. It goes along the path in order, as a place may be both a source and a target.
#pragma once
#include "gpu/tiles/kv.h"

template <class Spec>
struct Compact {
    using Cache = KvCache<typename Spec::Heads>;
    using Unit = WarpPerUnit<Spec::WARPS, Cache::PLANES>;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 0;

    struct Operands {
        Cache cache;
    };

    static LUCE_INLINE int items(const Counts& bound) { return Unit::items(bound.sequences); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        Unit unit(item);
        wait();
        if (unit.row >= pass.counts().sequences) return;
        const luce_sequence& sequence = pass.sequences[unit.row];
        bool of_values = unit.index >= Spec::Heads::KV_HEADS;
        auto tile = [&](int index) { return operands.cache.tile(pass, sequence, of_values, unit.index % Spec::Heads::KV_HEADS, index); };
        for (int depth = 0; depth < sequence.rows; depth++) {
            int from = sequence.cached + pass.rows[sequence.first_row + depth].node, to = sequence.cached + depth;
            if (from == to) continue;
            if (of_values) Cache::Values::move(tile(to), to % Cache::KEYS, tile(from), from % Cache::KEYS);
            else Cache::Keys::move(tile(to), to % Cache::KEYS, tile(from), from % Cache::KEYS);
        }
    }
};
