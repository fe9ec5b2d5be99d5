// out = output_gate * conv(input_gate * x), with a causal depthwise convolution that follows a tree's parent links.
//
// A chain's pass updates the conv state. A tree's pass logs every node's input to the convolution instead, and its
// commit (Spec::IS_COMMIT) updates the conv state from the accepted path.
//
// Layout: `conv_state` is [CONV_KERNEL - 1][WIDTH] for each slot, oldest first. `tree_log` is [node][WIDTH].
// Work: a thread group takes one segment of one token. In a chain, the first token's group takes all the tokens that
// read the conv state, and then overwrites it. A thread keeps to its channel, so that needs no barrier.
#pragma once
#include "common/work.h"

namespace portable {

template <class Spec>
struct GatedShortConv {
    using Operands = typename Spec::Operands;
    struct Shared {};
    static constexpr int WIDTH = Spec::WIDTH, TAPS = Spec::CONV_KERNEL, LENGTH = TAPS - 1;
    static constexpr int SEGMENT = 256, SEGMENTS = ceil_div(WIDTH, SEGMENT);

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens * SEGMENTS; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int item) {
        const int token = item / SEGMENTS, first_channel = item % SEGMENTS * SEGMENT;
        const luce_sequence sequence = group.batch.sequences[group.batch.tokens[token].sequence];
        const luce_token* tokens = group.batch.tokens + sequence.first_token;
        // A node is an index into the sequence's tokens in this batch. In a commit those are a chain.
        const int node = token - sequence.first_token;
        const bool is_tree = !Spec::IS_COMMIT && sequence.log_offset >= 0;
        float* state = in_slot(operands.conv_state, sequence.slot);

        auto for_each_channel = [&](auto visit) {
            group.for_each(minimum(SEGMENT, WIDTH - first_channel), [&](int i) { visit(first_channel + i); });
        };
        auto logged = [&](int of) { return operands.tree_log + size_t(sequence.log_offset + tokens[of].node) * WIDTH; };
        // Above the root, -1 is the newest entry of the conv state, -2 is the one before it, and so on.
        auto input = [&](int of, int channel) {
            if (of < 0) return sequence.cached > 0 ? state[(LENGTH + of) * WIDTH + channel] : 0.f;
            const int row = sequence.first_token + of;
            if constexpr (Spec::IS_COMMIT) return logged(of)[channel];
            else return operands.input_gate.at(group, row, channel) * operands.x.at(group, row, channel);
        };

        if constexpr (!Spec::IS_COMMIT) {
            const bool is_first_of_chain = !is_tree && node == 0;
            if (!is_tree && node > 0 && node < LENGTH) return;
            const int end = is_first_of_chain ? minimum(LENGTH, int(sequence.token_count)) : node + 1;
            for (int own = node; own < end; own++) {
                int taps[TAPS];
                for (int tap = LENGTH, from = own; tap >= 0; tap--) {
                    taps[tap] = from;
                    from = is_tree && from > 0 ? tokens[from].parent : from - 1;
                }
                const int row = sequence.first_token + own;
                for_each_channel([&](int channel) {
                    const float gate = operands.output_gate.at(group, row, channel);
                    float inputs[TAPS], sum = 0;
                    for (int tap = 0; tap < TAPS; tap++) inputs[tap] = input(taps[tap], channel);
                    for (int tap = 0; tap < TAPS; tap++) sum += operands.weight[channel * TAPS + tap] * inputs[tap];
                    operands.out[size_t(row) * WIDTH + channel] = gate * sum;
                    if (is_tree) logged(own)[channel] = inputs[LENGTH];
                });
            }
        }
        if (is_tree || node > 0) return;
        for_each_channel([&](int channel) {
            float kept[LENGTH];
            for (int age = 0; age < LENGTH; age++) kept[age] = input(sequence.token_count - LENGTH + age, channel);
            for (int age = 0; age < LENGTH; age++) state[age * WIDTH + channel] = kept[age];
        });
    }
};

}  // namespace portable
