// The first op of a Gated DeltaNet or Mamba-2 layer: the causal depthwise conv1d with SiLU, DeltaNet's L2 norm of q and
// k, and the gates.
//
// Layout: it reads the columns of x that Shape::Columns names, and writes each token's record (DeltaInputs in delta.h).
// Work: a warp takes KEY_DIM channels of one token, which in DeltaNet are one head of q, k or v. A token's last warps
// also compute its gates, with a lane for each value head.
// The convolution follows parent links, so it serves trees too. Above the root it reads the sequence's conv state.
#pragma once
#include "gpu/tiles/delta_conv.h"
#include "gpu/tiles/split_k.h"

template <class Spec>
struct DeltaConv {
    using Shape = typename Spec::Shape;
    using Layer = LinearAttention<Shape>;
    using Record = DeltaInputs<Shape>;
    using Conv = HeadConv<Spec>;
    using Values = typename Conv::Values;
    static constexpr int DIM = Conv::DIM, PER_LANE = Conv::PER_LANE, TAPS = Conv::TAPS;
    static constexpr int TASKS = ceil_div(Record::CHANNELS, DIM);
    static_assert(32 * TASKS >= Shape::VALUE_HEADS);
    using Task = WarpTask<Spec::WARPS, TASKS>;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 0;

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) { return Task::items(bound.tokens); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        Task task(item);
        bool has_work = task.token < pass.counts().tokens;
        const luce_token& token = pass.tokens[has_work ? task.token : 0];
        const luce_sequence& sequence = pass.sequences[token.sequence];
        const int first_token = sequence.first_token;
        // Lanes beyond the last channel, or the last head, repeat its work.
        const int channel = min(task.index * DIM + PER_LANE * lane_index(), Record::CHANNELS - PER_LANE);
        const int first_head = 32 * (TASKS - 1 - task.index);
        const int head = min(first_head + lane_index(), Shape::VALUE_HEADS - 1);
        const bool is_tree = sequence.log_offset >= 0;
        const bool may_enter_conv_state = is_tree || token.node >= sequence.token_count - (TAPS - 1);
        float* record = operands.records.of(sequence) + size_t(token.node) * Record::FLOATS;

        Conv conv;
        conv.load(operands, channel);
        const GateWeights<Shape> gate_weights(operands, head);
        int nodes[TAPS];
        Conv::find_taps(nodes, pass.tokens + first_token, token.node, is_tree);
        Values raw[TAPS] = {};
        UNROLL for (int tap = 0; tap < TAPS - 1; tap++)
            if (nodes[tap] < 0 && sequence.cached > 0)
                raw[tap] = Values::load(operands.conv_state.of(sequence, TAPS - 1 + nodes[tap]) + channel);
        wait();
        if (!has_work) return;

        float beta = operands.x.template load<1>(pass, task.token, Layer::beta_column(head))[0];
        float alpha = operands.x.template load<1>(pass, task.token, Layer::alpha_column(head))[0];
        const int column = Layer::channel_column(channel);
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
            // The load is unconditional, so that no branch keeps the taps' loads from being in flight together.
            Values current = operands.x.template load<PER_LANE>(pass, first_token + max(nodes[tap], 0), column);
            UNROLL for (int i = 0; i < PER_LANE; i++) raw[tap][i] = nodes[tap] < 0 ? raw[tap][i] : current[i];
        }
        Values out = conv.convolve(raw);
        if (!Shape::IS_MAMBA && task.index < 2 * Shape::KEY_HEADS) Conv::normalize(out, task.index < Shape::KEY_HEADS);
        if (first_head < Shape::VALUE_HEADS)
            reinterpret_cast<Gates*>(record + Record::GATES_OFFSET)[head] = gate_weights.gates(beta, alpha);
        out.store(record + channel);
        if (may_enter_conv_state) raw[TAPS - 1].store(record + Record::RAW_OFFSET + channel);
    }
};
