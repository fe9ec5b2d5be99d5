// The convolution (ops/delta_conv.h) and the recurrence (ops/delta_recurrent.h) as one op, with equal results.
//
// A block convolves the channels that it needs for all its sequence's tokens, which must fit one window. The blocks of
// a key head repeat each other's work on q and k, and all read the same conv state. So they count themselves once they
// have read it, and the last one overwrites it.
//
// Layout: the raw inputs are staged in the recurrence's window, after the conv state, and are convolved in place.
// Only a pending tree writes records, to its tree log. `counters` is [sequence][key head], and returns to zero.
// Work: see delta_rule.h. In the convolution a warp takes a token, and the rounds go from the last token to the first.
// A token reads only earlier ones, so no round overwrites what a later round reads.
#pragma once
#include "gpu/tiles/delta_conv.h"
#include "gpu/tiles/delta_rule.h"
#include "gpu/tiles/split_k.h"

template <class Spec>
struct ConvRecurrence {
    using Conv = typename Spec::First::Conv;
    using Rule = typename Spec::Second::Rule;
    using Shape = typename Rule::Shape;
    using Layer = LinearAttention<Shape>;
    using Record = DeltaInputs<Shape>;
    using Token = typename Rule::StagedToken;
    using Values = typename Conv::Values;
    using Float4 = Pack<float, 4>;
    static constexpr int DIM = Shape::KEY_DIM, LENGTH = ConvState<Shape>::LENGTH;
    static constexpr int THREADS = Rule::THREADS, WARPS = THREADS / 32;
    // A staged token's q, k and v, in chunks of four channels.
    static constexpr int CHUNKS = (2 * DIM + Rule::BLOCK_COLUMNS) / 4;
    static constexpr int KEY_HEAD_BLOCKS = Rule::SEQUENCE_BLOCKS / Shape::KEY_HEADS;
    static constexpr int COLUMN_STEP = Rule::BLOCK_COLUMNS;

    struct Shared {
        alignas(16) int owns_conv_state;
        Token conv_state[LENGTH];
        typename Rule::Shared rule;

        // Nodes from -LENGTH on are contiguous.
        DEVICE float* raw(int node) {
            return reinterpret_cast<float*>(conv_state) + (LENGTH + node) * sizeof(Token) / 4;
        }
    };

    static constexpr int SHARED_BYTES = sizeof(Shared);
    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) { return bound.sequences * Rule::SEQUENCE_BLOCKS; }

    static DEVICE OutputTile output_tile(const Pass& pass, int item) {
        if (item >= items(pass.counts())) return {};
        const int group = item / Rule::SEQUENCE_BLOCKS;
        const luce_sequence& sequence = pass.sequences[group];
        const int first_column = item % Rule::SEQUENCE_BLOCKS * Rule::BLOCK_COLUMNS;
        return {group, sequence.first_token, sequence.token_count, first_column, Rule::BLOCK_COLUMNS, 1};
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        if (item >= items(pass.counts())) return wait();
        Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
        Rule rule(pass, item, shared.rule);
        const auto& inputs = operands.first;
        load_conv_state(inputs.conv_state, rule, shared);
        Conv convs[3];
        UNROLL for (int part = 0; part < 3; part++)
            convs[part].load(inputs, channel_of(rule, lane_offset(part)));
        const GateWeights<Shape> gate_weights(inputs, rule.head);
        rule.prefetch(pass, operands.second.states);
        __syncthreads();  // the block has read the conv state
        uint32_t* counter = operands.counters + item / Rule::SEQUENCE_BLOCKS * Shape::KEY_HEADS + rule.key_head;
        const bool counts = threadIdx.x == 0 && !rule.is_tree;
        const uint32_t earlier_readers = counts ? atomicAdd(counter, 1u) : 0;
        wait();

        stage_inputs(pass, inputs.x, rule, shared);
        if (counts) {
            shared.owns_conv_state = earlier_readers == KEY_HEAD_BLOCKS - 1;
            if (earlier_readers == KEY_HEAD_BLOCKS - 1) *counter = 0;
        }
        __syncthreads();
        if (!rule.is_tree) store_conv_state(inputs.conv_state, rule, shared);
        const int count = rule.sequence.token_count;
        _Pragma("unroll 1") for (int end = count; end > 0; end -= WARPS)
            convolve(end - 1 - warp_index(), convs, gate_weights, inputs.records, rule, shared);
        __syncthreads();
        rule.run_window(0, count, operands.second.out, [&](int node) { return rule.staged(node); });
        if (!rule.is_tree) rule.store_state(operands.second.states);
    }

private:
    // Maps a float of a staged token to its channel.
    static DEVICE int channel_of(const Rule& rule, int offset) {
        if (offset >= 2 * DIM) return Layer::VALUES_OFFSET + rule.block * Rule::BLOCK_COLUMNS + offset - 2 * DIM;
        return (offset < DIM ? Layer::QUERIES_OFFSET : Layer::KEYS_OFFSET) + rule.key_head * DIM + offset % DIM;
    }

    // Returns a lane's first float in q, k or v. The lanes beyond the block's columns of v repeat the others.
    static DEVICE int lane_offset(int part) {
        return part * DIM + Conv::PER_LANE * lane_index() % (part < 2 ? DIM : Rule::BLOCK_COLUMNS);
    }

    template <class State>
    static DEVICE void load_conv_state(const State& state, const Rule& rule, Shared& shared) {
        for (int i = threadIdx.x; i < LENGTH * CHUNKS; i += THREADS) {
            const int age = i / CHUNKS, offset = i % CHUNKS * 4;
            Float4 values = {};
            if (rule.sequence.cached > 0)
                values = Float4::load(state.of(rule.sequence, age) + channel_of(rule, offset));
            values.store(shared.raw(age - LENGTH) + offset);
        }
    }

    template <class State>
    static DEVICE void store_conv_state(const State& state, const Rule& rule, Shared& shared) {
        for (int i = threadIdx.x; i < LENGTH * CHUNKS; i += THREADS) {
            const int age = i / CHUNKS, offset = i % CHUNKS * 4;
            if (offset < 2 * DIM && !shared.owns_conv_state) continue;
            Float4::load(shared.raw(rule.sequence.token_count - LENGTH + age) + offset)
                .store(state.of(rule.sequence, age) + channel_of(rule, offset));
        }
    }

    // Until the convolution, a token's gates hold its beta and alpha.
    template <class X>
    static DEVICE void stage_inputs(const Pass& pass, const X& x, const Rule& rule, Shared& shared) {
        constexpr int ROUNDS = ceil_div(Rule::WINDOW * CHUNKS, THREADS), BATCH = ROUNDS < 8 ? ROUNDS : 8;
        static_assert(Rule::WINDOW <= 32);
        const int first_token = rule.sequence.first_token, count = rule.sequence.token_count;
        const int gate_node = min(int(threadIdx.x), count - 1);
        const float beta = x.template load<1>(pass, first_token + gate_node, Layer::beta_column(rule.head))[0];
        const float alpha = x.template load<1>(pass, first_token + gate_node, Layer::alpha_column(rule.head))[0];
        _Pragma("unroll 1") for (int start = threadIdx.x; start < count * CHUNKS; start += BATCH * THREADS) {
            Float4 values[BATCH];
            UNROLL for (int n = 0; n < BATCH; n++) {
                // The load is unconditional, so that no branch keeps the batch from being in flight together.
                const int i = min(start + n * THREADS, count * CHUNKS - 1);
                const int column = Layer::channel_column(channel_of(rule, i % CHUNKS * 4));
                values[n] = x.template load<4>(pass, first_token + i / CHUNKS, column);
            }
            UNROLL for (int n = 0; n < BATCH; n++)
                if (const int i = start + n * THREADS; i < count * CHUNKS)
                    values[n].store(shared.raw(i / CHUNKS) + i % CHUNKS * 4);
        }
        if (int(threadIdx.x) < count) shared.rule.window[gate_node].gates = {beta, alpha};
    }

    // One round of the convolution. A warp with a negative node only takes part in the barrier.
    template <class Records>
    static DEVICE void convolve(int node, const Conv (&convs)[3], const GateWeights<Shape>& gate_weights,
                                const Records& records, const Rule& rule, Shared& shared) {
        Values raw[3], out[3];
        Gates gates;
        float diagonal;
        if (node >= 0) {
            int nodes[Conv::TAPS];
            Conv::find_taps(nodes, shared.rule.nodes, node, rule.is_tree);
            UNROLL for (int part = 0; part < 3; part++) {
                Values taps[Conv::TAPS];
                UNROLL for (int tap = 0; tap < Conv::TAPS; tap++)
                    taps[tap] = Values::load(shared.raw(nodes[tap]) + lane_offset(part));
                raw[part] = taps[Conv::TAPS - 1];
                out[part] = convs[part].convolve(taps);
                if (!Shape::IS_MAMBA && part < 2) Conv::normalize(out[part], part == 0);
            }
            const auto beta_alpha = Pack<float, 2>::load(&shared.rule.window[node].gates);
            gates = gate_weights.gates(beta_alpha[0], beta_alpha[1]);
            diagonal = Rule::diagonal(gates, out[1], out[0]);
        }
        __syncthreads();
        if (node < 0) return;

        float* record = records.of(rule.sequence) + size_t(node) * Record::FLOATS;
        const bool is_first_of_head = rule.block % Rule::HEAD_BLOCKS == 0;
        const bool is_first_of_key_head = is_first_of_head && rule.head == Layer::first_head_of(rule.key_head);
        UNROLL for (int part = 0; part < 3; part++) {
            if (part == 2 && Conv::PER_LANE * lane_index() >= Rule::BLOCK_COLUMNS) break;
            out[part].store(shared.raw(node) + lane_offset(part));
            if (!rule.is_tree || (part < 2 && !is_first_of_key_head)) continue;
            out[part].store(record + channel_of(rule, lane_offset(part)));
            raw[part].store(record + Record::RAW_OFFSET + channel_of(rule, lane_offset(part)));
        }
        if (lane_index() > 0) return;
        shared.rule.window[node].gates = {gates.decay, gates.beta, gates.log_decay, diagonal};
        if (rule.is_tree && is_first_of_head)
            reinterpret_cast<Gates*>(record + Record::GATES_OFFSET)[rule.head] = gates;
    }
};
