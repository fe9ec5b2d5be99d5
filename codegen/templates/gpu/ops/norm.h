// Norm of models/ops.py, encoded for the product that follows. x is [row][WIDTH] floats.
//
// A block takes a row, and its warps take turns at the spans. Before the head, row i of the result comes from the
// batch's i-th output, and x is left as it is.
#pragma once
#include "gpu/tiles/inputs.h"
#include "gpu/tiles/partials.h"

template <class Spec>
struct Norm {
    static constexpr int SPANS = ceil_div(Spec::WIDTH, SPAN), TURNS = ceil_div(SPANS, Spec::WARPS);
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 8 * SPANS;

    struct Operands {
        Encoded out;
        float* x;
        Partials<typename Spec::Branch> branch;
        const float *weight, *branch_weight, *scale;
        float* plain;  // the result as floats too, for a portable op
    };

    static LUCE_INLINE int items(const Counts& bound) { return Spec::ON_OUTPUTS ? bound.outputs : bound.rows; }

    static DEVICE int span(int turn) { return turn * Spec::WARPS + warp_index(); }
    static DEVICE int column(int turn) { return span(turn) * SPAN + 8 * lane_index(); }

    // x = rms(x) * weight, by the whole block. Each `use` has its own shared memory.
    static DEVICE void normalise(Eight (&x)[TURNS], const Eight (&weight)[TURNS], int use) {
        float* squares = reinterpret_cast<float*>(shared_memory()) + use * SPANS;
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            float sum = 0;
            UNROLL for (int i = 0; i < 8; i++) sum = fmaf(x[turn][i], x[turn][i], sum);
            sum = warp_sum(sum);
            if (lane_index() == 0 && span(turn) < SPANS) squares[span(turn)] = sum;
        }
        __syncthreads();
        float total = 0;
        UNROLL for (int i = 0; i < SPANS; i++) total += squares[i];
        float scale = rsqrtf(fmaf(total, 1.f / Spec::WIDTH, Spec::EPS));
        UNROLL for (int turn = 0; turn < TURNS; turn++)
            UNROLL for (int i = 0; i < 8; i++) x[turn][i] *= scale * weight[turn][i];
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        bool has_work = item < items(pass.counts());
        int row = Spec::ON_OUTPUTS && has_work ? pass.outputs[item] : item;
        Eight weight[TURNS] = {}, branch_weight[TURNS] = {}, x[TURNS], branch[TURNS] = {};
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            if (column(turn) < Spec::WIDTH) weight[turn] = Eight::load(operands.weight + column(turn));
            if (Spec::NORMS_BRANCH && column(turn) < Spec::WIDTH) branch_weight[turn] = Eight::load(operands.branch_weight + column(turn));
        }
        float scale = Spec::SCALED ? *operands.scale : 1.f;
        wait();
        if (!has_work) return;

        float* residual = operands.x + row * Spec::WIDTH;
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            // Lanes beyond the row load too, so that no branch holds the turns' loads apart.
            int within = min(column(turn), Spec::WIDTH - 8);
            x[turn] = Eight::load(residual + within);
            if constexpr (Spec::Branch::STRIDE > 0) branch[turn] = operands.branch.template load<8>(pass, row, within);
            if constexpr (Spec::NORMS_BRANCH) {
                UNROLL for (int i = 0; i < 8; i++) branch[turn][i] = column(turn) < Spec::WIDTH ? branch[turn][i] : 0.f;
            }
        }
        if constexpr (Spec::NORMS_BRANCH) normalise(branch, branch_weight, 1);
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            UNROLL for (int i = 0; i < 8; i++) x[turn][i] = column(turn) < Spec::WIDTH ? (x[turn][i] + branch[turn][i]) * scale : 0.f;
            if (!Spec::ON_OUTPUTS && column(turn) < Spec::WIDTH) x[turn].store(residual + column(turn));
        }

        normalise(x, weight, 0);
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            if (Spec::PLAIN && column(turn) < Spec::WIDTH) x[turn].store(operands.plain + item * Spec::WIDTH + column(turn));
            if (span(turn) < SPANS) operands.out.store(item, span(turn), x[turn]);
        }
    }
};
