// Gated DeltaNet and Mamba-2 (common/linear_attention.h) in their recurrent form. The same code runs chains, pending
// trees and commits, so their states are bit-identical. A pending tree logs its raw inputs, and a commit reruns the
// accepted path from that log.
//
// Layout: a slot holds the conv state as [CONV_KERNEL - 1][channel], oldest first. It holds each value head's recurrent
// state in strips of columns, as [strip][key dimension][column]. Columns are independent, so one strip stays in L1
// while all of a sequence's tokens pass through it. The tree log's tokens are laid out like those of x.
// Work: each token's q, k and v are first convolved into `convolved`. Then a task is one value head of one sequence.
// Mamba-2's norm spans several heads, and so is a third step.
#pragma once
#include "common/linear_attention.h"
#include "cpu/pass.h"
#include "cpu/tiles.h"

template <class Spec>
struct DeltaNet : Spec::Operands {
    using Shape = typename Spec::Shape;
    using Layer = LinearAttention<Shape>;
    static constexpr int KEY_HEADS = Shape::KEY_HEADS, VALUE_HEADS = Shape::VALUE_HEADS;
    static constexpr int KEY_DIM = Shape::KEY_DIM, VALUE_DIM = Shape::VALUE_DIM;
    static constexpr int CONV_KERNEL = Shape::CONV_KERNEL, CHANNELS = Layer::CHANNELS;
    // A part is the channels of one head of q, k or v.
    static constexpr int PARTS = 2 * KEY_HEADS + VALUE_HEADS;
    static constexpr int STRIP_VECTORS = std::min((VALUE_DIM % 32 ? 16 : 32) / LANES, 4);
    static constexpr int STRIP = STRIP_VECTORS * LANES;
    // Each column has this many partial sums, to hide the latency of the FMAs.
    static constexpr int PARTIALS = 8 / STRIP_VECTORS;
    // The rows of x are too far apart for the hardware prefetcher.
    static constexpr int PREFETCH_TOKENS = 4;
    using Conv = typename Spec::Conv;
    using Strip = Floats[KEY_DIM][STRIP_VECTORS];

    // x and `out` are null in a commit.
    using Operands = typename Spec::Operands;
    using Operands::conv, Operands::conv_bias, Operands::conv_states, Operands::convolved, Operands::decay;
    using Operands::dt_bias, Operands::norm, Operands::out, Operands::skip, Operands::states, Operands::tree_log;
    using Operands::x;
    const Pass& pass;

    void run() const {
        // A task takes one part through all of a sequence's tokens,
        // so no other task touches that part of the conv state.
        int sequences = pass.batch.sequence_count;
        pass.pool.run(sequences * PARTS, [&](int task, int) {
            const luce_sequence& sequence = pass.batch.sequences[task / PARTS];
            const int part = task % PARTS;
            if (part < KEY_HEADS) convolve<KEY_DIM>(sequence, query_channel(part), 1 / sqrtf(KEY_DIM));
            else if (part < 2 * KEY_HEADS) convolve<KEY_DIM>(sequence, key_channel(part - KEY_HEADS), 1);
            else convolve<VALUE_DIM>(sequence, value_channel(part - 2 * KEY_HEADS), 0);
        });
        Strip* branch_states = pass.workspace.reserve<Strip>(size_t(TREE_TOKENS) * pass.pool.threads());
        pass.pool.run(sequences * VALUE_HEADS, [&](int task, int thread) {
            recur(pass.batch.sequences[task / VALUE_HEADS], task % VALUE_HEADS, branch_states + thread * TREE_TOKENS);
        });
        if (Shape::IS_MAMBA && out) pass.for_each_token(Layer::VALUE_SIZE, [&](size_t token) { norm_groups(token); });
    }

    static int query_channel(int key_head) { return Layer::QUERIES_OFFSET + key_head * KEY_DIM; }
    static int key_channel(int key_head) { return Layer::KEYS_OFFSET + key_head * KEY_DIM; }
    static int value_channel(int head) { return Layer::VALUES_OFFSET + head * VALUE_DIM; }

    bool pending(const luce_sequence& sequence) const { return x && sequence.log_offset >= 0; }

    // In this file a node is an index into the sequence's tokens in this batch. In a commit those are a chain.
    const float* input(const luce_sequence& sequence, int node) const {
        size_t token = sequence.first_token + node;
        return x ? x + token * Spec::STRIDE : logged(sequence, pass.batch.tokens[token].node);
    }

    // Above the root, -1 is the newest entry of the conv state, -2 is the one before it, and so on.
    int parent(const luce_sequence& sequence, int node) const {
        return node > 0 && pending(sequence) ? pass.batch.tokens[sequence.first_token + node].parent : node - 1;
    }

    // Takes DIM channels from `first` on. DeltaNet scales them to this L2 norm, unless it is 0.
    template <int DIM>
    void convolve(const luce_sequence& sequence, int first, float l2_norm) const {
        const int column = Layer::channel_column(first);
        float* conv_state = in_slot(conv_states, sequence.slot) + first;
        static constexpr float ZEROS[DIM] = {};
        auto raw = [&](int node) {
            return node >= 0         ? input(sequence, node) + column
                   : sequence.cached ? conv_state + (CONV_KERNEL - 1 + node) * CHANNELS
                                     : ZEROS;
        };
        for (int node = 0; node < sequence.token_count; node++) {
            if (node + PREFETCH_TOKENS < sequence.token_count)
                prefetch<DIM * sizeof(float)>(raw(node + PREFETCH_TOKENS));
            const float* taps[CONV_KERNEL];
            for (int tap = CONV_KERNEL - 1, from = node; tap >= 0; tap--, from = parent(sequence, from))
                taps[tap] = raw(from);
            float* to = convolved_of<DIM>(sequence, node, first);
            for (int d = 0; d < DIM; d += LANES) {
                const uint8_t* weights =
                    conv + (first + d) / TILE * tile_bytes<Conv>(CONV_KERNEL) + (first + d) % TILE * Conv::BYTES;
                Floats sum = Shape::IS_MAMBA ? load<Floats>(conv_bias + first + d) : Floats{};
                UNROLL for (int tap = 0; tap < CONV_KERNEL; tap++)
                    sum = mul_add(load_floats<Conv>(weights + tap * TILE * Conv::BYTES), load<Floats>(taps[tap] + d),
                                  sum);
                store(to + d, silu(sum));
            }
            if (!Shape::IS_MAMBA && l2_norm) {
                float scale = l2_norm / sqrtf(sum_of_squares<DIM>(to) + Spec::EPS);
                for (int d = 0; d < DIM; d += LANES) store(to + d, load<Floats>(to + d) * scale);
            }
            if (pending(sequence)) memcpy(logged(sequence, node) + column, raw(node), DIM * sizeof(float));
        }
        if (pending(sequence)) return;
        for (int tap = 0; tap < CONV_KERNEL - 1; tap++)
            memcpy(conv_state + tap * CHANNELS, raw(sequence.token_count - (CONV_KERNEL - 1) + tap),
                   DIM * sizeof(float));
    }

    const float* z_of(const luce_sequence& sequence, int node, int head) const {
        return input(sequence, node) + Layer::z_column(head * VALUE_DIM);
    }

    float* logged(const luce_sequence& sequence, int node) const {
        return tree_log + size_t(sequence.log_offset + node) * Spec::STRIDE;
    }

    // `convolved` is [part][token][DIM], and `channel` is the part's first.
    template <int DIM>
    float* convolved_of(const luce_sequence& sequence, int node, int channel) const {
        return convolved + size_t(channel) * pass.token_count + size_t(sequence.first_token + node) * DIM;
    }

    float* out_of(const luce_sequence& sequence, int node, int head) const {
        return out + (size_t(sequence.first_token + node) * VALUE_HEADS + head) * VALUE_DIM;
    }

    void recur(const luce_sequence& sequence, int head, Strip* branch_states) const {
        Strip* state = reinterpret_cast<Strip*>(in_slot(states, sequence.slot) + head * KEY_DIM * VALUE_DIM);
        const int key_head = Layer::key_head_of(head);
        // This is safe even for a pending tree, because with `cached` at 0 the slot's state already counts as zero.
        if (sequence.cached == 0) memset(state, 0, KEY_DIM * VALUE_DIM * sizeof(float));
        int branch_state_of[TREE_TOKENS];
        if (pending(sequence)) assign_branch_states(sequence, branch_state_of);
        // The gates are computed for LUCE_MAX_TREE_TOKENS tokens at a time, so a tree takes one iteration.
        for (int first = 0; first < sequence.token_count; first += LUCE_MAX_TREE_TOKENS) {
            int count = std::min<int>(LUCE_MAX_TREE_TOKENS, sequence.token_count - first);
            Gates gates[LUCE_MAX_TREE_TOKENS];
            for (int i = 0; i < count; i++) gates[i] = gates_of(sequence, first + i, head);
            for (int strip = 0; strip < VALUE_DIM / STRIP; strip++)
                for (int node = first; node < first + count; node++) {
                    auto after = [&](int n) -> Strip& {
                        return n >= 0 && pending(sequence) ? branch_states[branch_state_of[n]] : state[strip];
                    };
                    float discarded[STRIP];
                    step(after(parent(sequence, node)), after(node), gates[node - first],
                         convolved_of<KEY_DIM>(sequence, node, query_channel(key_head)),
                         convolved_of<KEY_DIM>(sequence, node, key_channel(key_head)),
                         convolved_of<VALUE_DIM>(sequence, node, value_channel(head)) + strip * STRIP,
                         out ? out_of(sequence, node, head) + strip * STRIP : discarded,
                         node == 0 && sequence.token_count >= PREFETCH_MIN_TOKENS ? state + strip + 1 : nullptr);
                }
            for (int node = first; out && node < first + count; node++) {
                if (node + PREFETCH_TOKENS < sequence.token_count)
                    prefetch<VALUE_DIM * sizeof(float)>(z_of(sequence, node + PREFETCH_TOKENS, head));
                float* result = out_of(sequence, node, head);
                const float* z = z_of(sequence, node, head);
                if constexpr (!Shape::IS_MAMBA) rms_norm<VALUE_DIM>(result, norm, Spec::EPS, result);
                for (int d = 0; d < VALUE_DIM; d += LANES)
                    store(result + d, load<Floats>(result + d) * silu(load<Floats>(z + d)));
            }
        }
    }

    void norm_groups(size_t token) const {
        for (int first = 0; first < Layer::VALUE_SIZE; first += Layer::NORM_SIZE) {
            float* group = out + token * Layer::VALUE_SIZE + first;
            rms_norm<Layer::NORM_SIZE>(group, norm + first, Spec::EPS, group);
        }
    }

    // Gives each node of a tree a strip for its state. A node's last child reuses the node's strip.
    void assign_branch_states(const luce_sequence& sequence, int* branch_state_of) const {
        int last_child[TREE_TOKENS], used = 0;
        for (int node = 0; node < sequence.token_count; node++)
            if (parent(sequence, node) >= 0) last_child[parent(sequence, node)] = node;
        for (int node = 0; node < sequence.token_count; node++) {
            int parent_node = parent(sequence, node);
            branch_state_of[node] =
                parent_node >= 0 && last_child[parent_node] == node ? branch_state_of[parent_node] : used++;
        }
    }

    struct Gates {
        float decay, beta, skip;
    };

    Gates gates_of(const luce_sequence& sequence, int node, int head) const {
        float beta = input(sequence, node)[Layer::beta_column(head)];
        float alpha = input(sequence, node)[Layer::alpha_column(head)];
        if (pending(sequence)) {
            logged(sequence, node)[Layer::beta_column(head)] = beta;
            logged(sequence, node)[Layer::alpha_column(head)] = alpha;
        }
        const float step = softplus(alpha + dt_bias[head]), kept = exp(splat(decay[head] * step))[0];
        return Shape::IS_MAMBA ? Gates{kept, step, skip[head]} : Gates{kept, 1 / (1 + expf(-beta)), 0};
    }

    // Applies one token to one strip. `to` may alias `from`.
    // `ahead` is prefetched unless it is null.
    static void step(const Strip& from, Strip& to, Gates gates, const float* q, const float* k, const float* v,
                     float* result, const Strip* ahead) {
        Floats state_dot_k[PARTIALS][STRIP_VECTORS] = {};
        Floats state_dot_q[PARTIALS][STRIP_VECTORS] = {};
        Floats delta[STRIP_VECTORS];
        for (int d = 0; !Shape::IS_MAMBA && d < KEY_DIM; d += PARTIALS)
            UNROLL for (int c = 0; c < PARTIALS; c++)
                UNROLL for (int i = 0; i < STRIP_VECTORS; i++)
                    state_dot_k[c][i] =
                        mul_add(load_in_order<Floats>(&from[d + c][i]), splat(k[d + c]), state_dot_k[c][i]);
        UNROLL for (int i = 0; i < STRIP_VECTORS; i++)
            delta[i] = (load<Floats>(v + i * LANES) - sum_partials(state_dot_k, i) * gates.decay) * gates.beta;
        for (int d = 0; d < KEY_DIM; d += PARTIALS)
            UNROLL for (int c = 0; c < PARTIALS; c++) {
                if (c == 0 && ahead) prefetch<PARTIALS * STRIP * sizeof(float)>((*ahead)[d]);
                Floats key = splat(k[d + c]), query = splat(q[d + c]);
                UNROLL for (int i = 0; i < STRIP_VECTORS; i++) {
                    Floats next = mul_add(key, delta[i], from[d + c][i] * gates.decay);
                    to[d + c][i] = next;
                    state_dot_q[c][i] = mul_add(next, query, state_dot_q[c][i]);
                }
            }
        UNROLL for (int i = 0; i < STRIP_VECTORS; i++) {
            Floats sum = sum_partials(state_dot_q, i);
            if (Shape::IS_MAMBA) sum = mul_add(splat(gates.skip), load<Floats>(v + i * LANES), sum);
            store(result + i * LANES, sum);
        }
    }

    static LUCE_INLINE Floats sum_partials(const Floats (&partials)[PARTIALS][STRIP_VECTORS], int i) {
        Floats sum = partials[0][i];
        UNROLL for (int c = 1; c < PARTIALS; c++) sum += partials[c][i];
        return sum;
    }
};
