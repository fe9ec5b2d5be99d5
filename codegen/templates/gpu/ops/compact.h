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
        int dim = 8 * lane_index();
        wait();
        if (unit.row >= pass.counts().sequences || dim >= Spec::Heads::HEAD_DIM) return;
        const luce_sequence& sequence = pass.sequences[unit.row];
        auto place = [&](int node) { return operands.cache.at(pass, sequence, unit.index, sequence.cached + node) + dim; };
        for (int depth = 0; depth < sequence.rows; depth++) {
            int node = pass.rows[sequence.first_row + depth].node;
            if (node != depth) Pack<uint32_t, 4>::load(place(node)).store(place(depth));
        }
    }
};
