// Adds up attention's splits (kv.h), applies the gate, and encodes the result for the product that follows.
// A warp takes a span of a row, and a lane eight values of one head.
#pragma once
#include "gpu/tiles/inputs.h"
#include "gpu/tiles/kv.h"
#include "gpu/tiles/partials.h"

template <class Spec>
struct Merge {
    using Heads = typename Spec::Heads;
    using In = Splits<typename Spec::Splitting>;
    static constexpr int DIM = Heads::HEAD_DIM, WIDTH = Heads::HEADS * DIM;
    using Unit = WarpPerUnit<Spec::WARPS, ceil_div(WIDTH, SPAN)>;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 0;
    // Splits whose loads are in flight together.
    static constexpr int AT_ONCE = 16;

    struct Operands {
        Encoded out;
        In splits;
        Partials<typename Spec::Source> x;
    };

    static LUCE_INLINE int items(const Counts& bound) { return Unit::items(bound.rows); }

    static DEVICE Eight mean(const In& splits, size_t first, int used, int dim) {
        Eight sum = {};
        float highest = -1e30f, total = 0;
        for (int start = 0; start < used; start += AT_ONCE) {
            Pack<uint32_t, 4> means[AT_ONCE];
            float log_weights[AT_ONCE], top = highest;
            UNROLL for (int n = 0; n < AT_ONCE; n++) {
                size_t at = first + min(start + n, used - 1);
                means[n] = Pack<uint32_t, 4>::load(splits.means + at * DIM + dim);
                log_weights[n] = splits.log_weights[at];
                top = fmaxf(top, log_weights[n]);
            }
            float shrink = exp2f(highest - top);
            highest = top;
            total *= shrink;
            UNROLL for (int i = 0; i < 8; i++) sum[i] *= shrink;
            UNROLL for (int n = 0; n < AT_ONCE; n++) {
                float weight = start + n < used ? exp2f(log_weights[n] - top) : 0.f;
                total += weight;
                UNROLL for (int i = 0; i < 8; i++) sum[i] = fmaf(weight, half_of(means[n][i / 2], i % 2), sum[i]);
            }
        }
        UNROLL for (int i = 0; i < 8; i++) sum[i] = __fdividef(sum[i], total);
        return sum;
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        Unit unit(item);
        bool has_work = unit.row < pass.counts().rows;
        const luce_row& row = pass.rows[has_work ? unit.row : 0];
        int splits = In::count(pass.bound), used = min(splits, ceil_div(In::keys_of(pass.sequences[row.sequence], row.node), Heads::TILE_KEYS));
        wait();
        if (!has_work) return;
        int column = unit.index * SPAN + 8 * lane_index(), head = column / DIM, dim = column % DIM;
        Eight out = {};
        [[maybe_unused]] Eight gate = {};
        if (column < WIDTH) {
            if constexpr (Heads::GATED) gate = operands.x.template load<8>(pass, unit.row, (2 * head + 1) * DIM + dim);
            if constexpr (Spec::HEAD_GATES_AT > 0) gate[0] = operands.x.template load<1>(pass, unit.row, Spec::HEAD_GATES_AT + head)[0];
            out = mean(operands.splits, size_t(unit.row * Heads::HEADS + head) * splits, used, dim);
        }
        KvCache<Heads>::Values::turn_back(out.at, dim);
        if constexpr (Heads::GATED) {
            UNROLL for (int i = 0; i < 8; i++) out[i] *= sigmoid(gate[i]);
        }
        if constexpr (Spec::HEAD_GATES_AT > 0) {
            UNROLL for (int i = 0; i < 8; i++) out[i] *= softplus(gate[0]);
        }
        operands.out.store(unit.row, unit.index, out);
    }
};
