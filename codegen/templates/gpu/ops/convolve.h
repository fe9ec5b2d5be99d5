// The first op of a DeltaNet layer: from x = [q | k | v | z | beta | alpha] to each row's record (delta.h).
//
// A warp takes one head of q, k or v for one row. The taps read the row, its nearest ancestors, and above the root the
// sequence's history. The warp of a value head also works out that head's gates.
#pragma once
#include "gpu/tiles/delta.h"
#include "gpu/tiles/partials.h"

template <class Spec>
struct Convolve {
    using Shape = typename Spec::Shape;
    using Record = Records<Shape>;
    static constexpr int DIM = Shape::HEAD_DIM, EACH = DIM / 32, TAPS = Shape::TAPS;
    static constexpr int BETA_COLUMN = Record::CHANNELS + Shape::VALUE_HEADS * DIM, ALPHA_COLUMN = BETA_COLUMN + Shape::VALUE_HEADS;
    using Unit = WarpPerUnit<Spec::WARPS, Record::CHANNELS / DIM>;
    using Values = Pack<float, EACH>;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 0;

    struct Operands {
        Record records;
        Partials<typename Spec::Source> x;
        History<Shape> history;
        const float *taps, *decay, *step_bias;
    };

    static LUCE_INLINE int items(const Counts& bound) { return Unit::items(bound.rows); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        Unit unit(item);
        bool has_work = unit.row < pass.counts().rows;
        const luce_row& row = pass.rows[has_work ? unit.row : 0];
        const luce_sequence& sequence = pass.sequences[row.sequence];
        const int first_row = sequence.first_row, channel = unit.index * DIM + EACH * lane_index();
        const int value_head = unit.index - 2 * Shape::KEY_HEADS;
        const bool is_tree = sequence.log_row >= 0, may_be_history = is_tree || row.node >= sequence.rows - (TAPS - 1);
        float* record = operands.records.of(sequence) + size_t(row.node) * Record::FLOATS;

        auto taps = Pack<float, EACH * TAPS>::load(operands.taps + channel * TAPS);
        float decay = operands.decay[max(value_head, 0)], step_bias = operands.step_bias[max(value_head, 0)];
        int nodes[TAPS];  // -1 is the last committed token
        Values raw[TAPS] = {};
        nodes[TAPS - 1] = row.node;
        UNROLL for (int tap = TAPS - 2; tap >= 0; tap--) {
            int child = nodes[tap + 1];
            nodes[tap] = is_tree && child > 0 ? pass.rows[first_row + child].parent : child - 1;
            if (nodes[tap] < 0 && sequence.cached > 0) raw[tap] = Values::load(operands.history.of(sequence, TAPS - 1 + nodes[tap]) + channel);
        }
        wait();
        if (!has_work) return;

        float beta = operands.x.template load<1>(pass, unit.row, BETA_COLUMN + max(value_head, 0))[0];
        float alpha = operands.x.template load<1>(pass, unit.row, ALPHA_COLUMN + max(value_head, 0))[0];
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            // Loaded whether it is needed or not, so that no branch keeps the taps' loads apart.
            Values fresh = operands.x.template load<EACH>(pass, first_row + max(nodes[tap], 0), channel);
            UNROLL for (int i = 0; i < EACH; i++) raw[tap][i] = nodes[tap] < 0 ? raw[tap][i] : fresh[i];
        }
        Values out;
        float squares = 0;
        UNROLL for (int i = 0; i < EACH; i++) {
            float sum = 0;
            UNROLL for (int tap = 0; tap < TAPS; tap++) sum = fmaf(taps[i * TAPS + tap], raw[tap][i], sum);
            out[i] = silu(sum);
            squares = fmaf(out[i], out[i], squares);
        }
        if (value_head < 0) {
            float scale = rsqrtf(warp_sum(squares) + Spec::EPS) * (unit.index < Shape::KEY_HEADS ? rsqrtf(float(DIM)) : 1.f);
            UNROLL for (int i = 0; i < EACH; i++) out[i] *= scale;
        } else if (lane_index() == 0) {
            // Nothing survives so steep a decay, and a steeper one would swamp the chunked form's running sum.
            float log_decay = fmaxf(decay * softplus(alpha + step_bias), -80.f);
            reinterpret_cast<Gates*>(record + Record::GATES_AT)[value_head] = {expf(log_decay), sigmoid(beta), log_decay};
        }
        out.store(record + channel);
        if (may_be_history) raw[TAPS - 1].store(record + Record::RAW_AT + channel);
    }
};
