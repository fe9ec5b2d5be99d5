// The last op of a DeltaNet layer: out = rms(head) * norm * silu(z), encoded for the product that follows.
// A warp takes a span of a row, which holds whole heads.
#pragma once
#include "gpu/tiles/delta.h"
#include "gpu/tiles/inputs.h"
#include "gpu/tiles/partials.h"

template <class Spec>
struct Gate {
    using Shape = typename Spec::Shape;
    static constexpr int DIM = Shape::HEAD_DIM, WIDTH = Shape::VALUE_HEADS * DIM;
    using Unit = WarpPerUnit<Spec::WARPS, ceil_div(WIDTH, SPAN)>;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 0;

    struct Operands {
        Encoded out;
        const float* heads;
        Partials<typename Spec::Source> x;
        const float* norm;
    };

    static LUCE_INLINE int items(const Counts& bound) { return Unit::items(bound.rows); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        Unit unit(item);
        bool has_work = unit.row < pass.counts().rows;
        int column = unit.index * SPAN + 8 * lane_index();
        Eight norm = Eight::load(operands.norm + column % DIM), values = {}, z = {};
        wait();
        if (!has_work) return;
        if (column < WIDTH) {
            values = Eight::load(operands.heads + unit.row * WIDTH + column);
            z = operands.x.template load<8>(pass, unit.row, Records<Shape>::CHANNELS + column);
        }
        float squares = 0;
        UNROLL for (int i = 0; i < 8; i++) squares = fmaf(values[i], values[i], squares);
        float scale = rsqrtf(fmaf(warp_sum<DIM / 8>(squares), 1.f / DIM, Spec::EPS));
        UNROLL for (int i = 0; i < 8; i++) values[i] *= scale * norm[i] * silu(z[i]);
        operands.out.store(unit.row, unit.index, values);
    }
};
