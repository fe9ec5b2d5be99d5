// DeepSeek V4's compressor, which pools each group of RATIO tokens with a softmax for each channel.
// With STORES_ROWS it appends the result to a cache, as store_rows.h does. Otherwise the result goes to `out`.
//
// The softmax is online, and takes one token at a time. So the state of an open group has three floats a channel
// however many tokens it has seen, and a group gets the same bits wherever the passes end. With OVERLAP, a group starts
// with the first halves of the previous group's tokens, and two groups are open at a time.
// A tree's pass leaves the state alone, and logs each node's inputs. Its commit (IS_COMMIT) replays the accepted path.
//
// Layout: `state` is [group % OPEN_GROUPS][WIDTH] Pools in each slot. `tree_log` is [node][values | gates].
// Work: a thread group takes one token, and pools the group that it closes. In a chain, the first token's takes all
// the groups that read the state, and then overwrites it. A thread keeps to its channel, so that needs no barrier.
#pragma once
#include <type_traits>

#include "portable/row_transforms.h"

namespace portable {

template <class Spec>
struct Compress {
    using Operands = typename Spec::Operands;
    struct Nothing {};
    using Shared = std::conditional_t<Spec::STORES_ROWS, RowWriter<Spec>, Nothing>;
    static constexpr int WIDTH = Spec::WIDTH, RATIO = Spec::RATIO, OPEN_GROUPS = 1 + Spec::OVERLAP;
    static constexpr int INPUTS = OPEN_GROUPS * WIDTH;
    // The loads of so many tokens are in flight together.
    static constexpr int BATCH = RATIO < 8 ? RATIO : 8;

    struct Pool {
        float max_gate = -1e30f, denominator = 0, numerator = 0;

        LUCE_INLINE void add(float value, float gate) {
            const float new_max = fmaxf(max_gate, gate);
            const float rescale = expf(max_gate - new_max), weight = expf(gate - new_max);
            denominator = fmaf(denominator, rescale, weight);
            numerator = fmaf(numerator, rescale, weight * value);
            max_gate = new_max;
        }
    };

    static LUCE_INLINE int items(const Counts& counts) { return Spec::IS_COMMIT ? counts.sequences : counts.tokens; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int item) {
        const TokenPath path(group.batch, Spec::IS_COMMIT ? group.batch.sequences[item].first_token : item);
        const int length = path.sequence.cached + path.sequence.token_count;
        if constexpr (!Spec::IS_COMMIT) {
            if (path.is_tree()) log_inputs(group, operands, path, item);
            close_groups(group, operands, path, item);
            if (path.is_tree() || path.node > 0) return;
        }
        group.template for_each<WIDTH>([&](int channel) {
            Pool open[OPEN_GROUPS];
            for (int i = 0; i < OPEN_GROUPS; i++)
                open[i] = pool(group, operands, path, length / RATIO + i, length, channel);
            for (int i = 0; i < OPEN_GROUPS; i++) state_of(operands, path, length / RATIO + i)[channel] = open[i];
        });
    }

private:
    static LUCE_INLINE Pool* state_of(const Operands& operands, const TokenPath& path, int index) {
        return reinterpret_cast<Pool*>(in_slot(operands.state, path.sequence.slot)) + index % OPEN_GROUPS * WIDTH;
    }

    static LUCE_INLINE float* logged(const Operands& operands, const TokenPath& path, int node) {
        return operands.tree_log + size_t(path.sequence.log_offset + node) * 2 * INPUTS;
    }

    template <class ThreadGroup>
    static GROUP_FUNCTION void log_inputs(const ThreadGroup& group, const Operands& operands, const TokenPath& path,
                                          int token) {
        float* to = logged(operands, path, path.node);
        group.for_each(INPUTS, [&](int i) {
            const float value = operands.values.at(group, token, i), gate = operands.gates.at(group, token, i);
            to[i] = value, to[INPUTS + i] = gate;
        });
    }

    template <class ThreadGroup>
    static GROUP_FUNCTION void close_groups(const ThreadGroup& group, const Operands& operands, const TokenPath& path,
                                            int token) {
        const luce_sequence& sequence = path.sequence;
        int first = path.position() / RATIO, end = (path.position() + 1) / RATIO;
        if constexpr (!Spec::STORES_ROWS) {
            if (first == end) group.for_each(WIDTH, [&](int i) { operands.out[size_t(token) * WIDTH + i] = 0; });
        }
        if (!path.is_tree()) {
            const int first_stateless = sequence.cached / RATIO + OPEN_GROUPS;
            if (path.node == 0) end = minimum((sequence.cached + sequence.token_count) / RATIO, first_stateless);
            else first = maximum(first, first_stateless);
        }
        for (int index = first; index < end; index++) {
            const int group_end = (index + 1) * RATIO;
            float* result;
            if constexpr (Spec::STORES_ROWS) result = group.shared.values;
            else result = operands.out + size_t(sequence.first_token + path.node_at(group_end - 1)) * WIDTH;
            group.template for_each<WIDTH>([&](int channel) {
                const Pool closed = pool(group, operands, path, index, group_end, channel);
                result[channel] = closed.numerator / closed.denominator;
            });
            if constexpr (Spec::STORES_ROWS) group.shared.store(group, operands, path, index);
        }
    }

    // Returns one channel of group `index`, with all its tokens before the position `end`.
    template <class ThreadGroup>
    static GROUP_FUNCTION Pool pool(const ThreadGroup& group, const Operands& operands, const TokenPath& path,
                                    int index, int end, int channel) {
        const luce_sequence& sequence = path.sequence;
        const int start = maximum(index - Spec::OVERLAP, 0) * RATIO;
        Pool sum = start < sequence.cached ? state_of(operands, path, index)[channel] : Pool{};
        for (int first = maximum(start, int(sequence.cached)); first < end; first += BATCH) {
            float values[BATCH], gates[BATCH];
            for (int i = 0; i < BATCH; i++) {
                const int position = minimum(first + i, end - 1);
                const int column = channel + (Spec::OVERLAP && position >= index * RATIO ? WIDTH : 0);
                if constexpr (Spec::IS_COMMIT) {
                    const luce_token& accepted = path.tokens[sequence.first_token + position - sequence.cached];
                    const float* inputs = logged(operands, path, accepted.node);
                    values[i] = inputs[column], gates[i] = inputs[INPUTS + column];
                } else {
                    const int token = sequence.first_token + path.node_at(position);
                    values[i] = operands.values.at(group, token, column);
                    gates[i] = operands.gates.at(group, token, column);
                }
                if (Spec::HAS_POSITION_BIAS) gates[i] += operands.position_bias[position % RATIO * INPUTS + column];
            }
            for (int i = 0; i < BATCH; i++)
                if (first + i < end) sum.add(values[i], gates[i]);
        }
        return sum;
    }
};

}  // namespace portable
