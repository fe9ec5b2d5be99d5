// out = silu(gate) * up, encoded for the product that follows, from x = [gate | up] for each of PARTS.
// A warp takes a span of a row, and each part has whole spans.
#pragma once
#include "gpu/tiles/inputs.h"
#include "gpu/tiles/partials.h"

template <class Spec>
struct Swiglu {
    static constexpr int SPANS = ceil_div(Spec::WIDTH, SPAN);
    using Unit = WarpPerUnit<Spec::WARPS, Spec::PARTS * SPANS>;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 0;

    struct Operands {
        Encoded out;
        Partials<typename Spec::Source> x;
    };

    static LUCE_INLINE int items(const Counts& bound) { return Unit::items(bound.rows); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        Unit unit(item);
        bool has_work = unit.row < pass.counts().rows;
        wait();
        if (!has_work) return;
        int column = unit.index % SPANS * SPAN + 8 * lane_index(), part_at = unit.index / SPANS * 2 * Spec::WIDTH;
        Eight out = {};
        if (column < Spec::WIDTH) {
            Eight gate = operands.x.template load<8>(pass, unit.row, part_at + column);
            Eight up = operands.x.template load<8>(pass, unit.row, part_at + Spec::WIDTH + column);
            UNROLL for (int i = 0; i < 8; i++) out[i] = (Spec::GELU ? gelu(gate[i]) : silu(gate[i])) * up[i];
        }
        operands.out.store(unit.row, unit.index, out);
    }
};
