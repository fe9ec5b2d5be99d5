// Encodes [row][WIDTH] floats for the product that follows. A warp takes a span of a row.
#pragma once
#include "gpu/tiles/inputs.h"

template <class Spec>
struct Encode {
    using Unit = WarpPerUnit<Spec::WARPS, ceil_div(Spec::WIDTH, SPAN)>;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 0;

    struct Operands {
        Encoded out;
        const float* x;
    };

    static LUCE_INLINE int items(const Counts& bound) { return Unit::items(bound.rows); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        Unit unit(item);
        bool has_work = unit.row < pass.counts().rows;
        wait();
        if (!has_work) return;
        int column = unit.index * SPAN + 8 * lane_index();
        Eight values = {};
        if (column < Spec::WIDTH) values = Eight::load(operands.x + size_t(unit.row) * Spec::WIDTH + column);
        operands.out.store(unit.row, unit.index, values);
    }
};
