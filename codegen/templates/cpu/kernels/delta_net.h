// Gated DeltaNet, token by token, for chains, pending trees and their commits alike.
//
// A slot holds the convolution's window, [TAPS - 1][channel] from the oldest, and for each value head a state cut into
// strips of columns, [strip][key dim][column]. Columns are independent, so a strip stays in the first-level cache while
// all of a sequence's rows go by. A pending tree logs its raw inputs, and a commit runs the path again from them.
//
// First each row's q, k and v are convolved into `mixed`. Then a task is one value head of one sequence.
#pragma once
#include "cpu/pass.h"
#include "cpu/tiles.h"

template <class Shape>
struct DeltaNet {
    static constexpr int KEY_HEADS = Shape::KEY_HEADS, VALUE_HEADS = Shape::VALUE_HEADS;
    static constexpr int DIM = Shape::DIM, TAPS = Shape::TAPS;
    // A part is a head's worth of channels: one head of q, k or v.
    static constexpr int PARTS = 2 * KEY_HEADS + VALUE_HEADS, CHANNELS = PARTS * DIM;
    static constexpr int BETA_AT = CHANNELS + VALUE_HEADS * DIM, ALPHA_AT = BETA_AT + VALUE_HEADS;
    static constexpr int WIDTH = ALPHA_AT + VALUE_HEADS;
    static constexpr int STRIP_VECTORS = std::min(32 / LANES, 4), STRIP = STRIP_VECTORS * LANES;
    static constexpr int CHAINS = 8 / STRIP_VECTORS;  // partial sums for each column, so that their additions overlap
    static constexpr int ROWS_AHEAD = 4;  // rows of x are too far apart for the processor to fetch them unasked
    using Conv = typename Shape::Conv;
    using Strip = Floats[DIM][STRIP_VECTORS];

    const Pass& pass;
    const float* x;  // null in a commit, as `out` is
    const uint8_t* conv;
    const float *decay, *step_bias, *norm;
    float *windows, *states, *log, *mixed, *out;

    void run() const {
        // A task takes one part through all of a sequence's rows, so it alone touches that part of the window.
        int sequences = pass.batch.sequence_count;
        pass.pool.run(sequences * PARTS,
                      [&](int task, int) { convolve(pass.batch.sequences[task / PARTS], task % PARTS); });
        Strip* spares = pass.workspace.reserve<Strip>(size_t(TREE_ROWS) * pass.pool.threads());
        pass.pool.run(sequences * VALUE_HEADS, [&](int task, int thread) {
            recur(pass.batch.sequences[task / VALUE_HEADS], task % VALUE_HEADS, spares + thread * TREE_ROWS);
        });
    }

    bool pending(const luce_sequence& sequence) const { return x && sequence.log_row >= 0; }

    // Here a node is an index into the sequence's rows of this batch, which in a commit are a chain.
    const float* input(const luce_sequence& sequence, int node) const {
        size_t row = sequence.first_row + node;
        return x ? x + row * WIDTH : log + size_t(sequence.log_row + pass.batch.rows[row].node) * WIDTH;
    }

    // Above the root, -1 is the newest row of the window, -2 the one before it, and so on.
    int parent(const luce_sequence& sequence, int node) const {
        return node > 0 && pending(sequence) ? pass.batch.rows[sequence.first_row + node].parent : node - 1;
    }

    void convolve(const luce_sequence& sequence, int part) const {
        int first = part * DIM;
        float* window = windows + size_t(sequence.slot) * (TAPS - 1) * CHANNELS + first;
        static constexpr float ZEROS[DIM] = {};
        auto raw = [&](int node) {
            return node >= 0         ? input(sequence, node) + first
                   : sequence.cached ? window + (TAPS - 1 + node) * CHANNELS
                                     : ZEROS;
        };
        for (int node = 0; node < sequence.rows; node++) {
            if (node + ROWS_AHEAD < sequence.rows) prefetch<DIM * sizeof(float)>(raw(node + ROWS_AHEAD));
            const float* taps[TAPS];
            for (int tap = TAPS - 1, from = node; tap >= 0; tap--, from = parent(sequence, from)) taps[tap] = raw(from);
            float* to = mixed_of(sequence, node, part);
            for (int d = 0; d < DIM; d += LANES) {
                const uint8_t* weights =
                    conv + (first + d) / TILE * tile_bytes<Conv>(TAPS) + (first + d) % TILE * Conv::BYTES;
                Floats sum = {};
                UNROLL for (int tap = 0; tap < TAPS; tap++)
                    sum = mul_add(load_floats<Conv>(weights + tap * TILE * Conv::BYTES), load<Floats>(taps[tap] + d),
                                  sum);
                store(to + d, silu(sum));
            }
            if (part < 2 * KEY_HEADS) {
                float scale = (part < KEY_HEADS ? 1 / sqrtf(DIM) : 1) / sqrtf(sum_of_squares<DIM>(to) + Shape::EPS);
                for (int d = 0; d < DIM; d += LANES) store(to + d, load<Floats>(to + d) * scale);
            }
            if (pending(sequence)) memcpy(logged(sequence, node) + first, raw(node), DIM * sizeof(float));
        }
        if (pending(sequence)) return;
        for (int tap = 0; tap < TAPS - 1; tap++)
            memcpy(window + tap * CHANNELS, raw(sequence.rows - (TAPS - 1) + tap), DIM * sizeof(float));
    }

    const float* z_of(const luce_sequence& sequence, int node, int head) const {
        return input(sequence, node) + CHANNELS + head * DIM;
    }

    float* logged(const luce_sequence& sequence, int node) const {
        return log + size_t(sequence.log_row + node) * WIDTH;
    }

    float* mixed_of(const luce_sequence& sequence, int node, int part) const {
        return mixed + (size_t(part) * pass.rows + sequence.first_row + node) * DIM;
    }

    float* out_of(const luce_sequence& sequence, int node, int head) const {
        return out + (size_t(sequence.first_row + node) * VALUE_HEADS + head) * DIM;
    }

    void recur(const luce_sequence& sequence, int head, Strip* spares) const {
        Strip* state = reinterpret_cast<Strip*>(states + (size_t(sequence.slot) * VALUE_HEADS + head) * DIM * DIM);
        // Even under a pending tree: at `cached` 0 the slot counts as zero already.
        if (sequence.cached == 0) memset(state, 0, DIM * DIM * sizeof(float));
        int spare_of[TREE_ROWS];
        if (pending(sequence)) assign_spares(sequence, spare_of);
        // The gates are worked out for a stretch of rows at a time; a tree fits in one.
        for (int first = 0; first < sequence.rows; first += LUCE_MAX_TREE_ROWS) {
            int count = std::min<int>(LUCE_MAX_TREE_ROWS, sequence.rows - first);
            Gates gates[LUCE_MAX_TREE_ROWS];
            for (int i = 0; i < count; i++) gates[i] = gates_of(sequence, first + i, head);
            for (int strip = 0; strip < DIM / STRIP; strip++)
                for (int node = first; node < first + count; node++) {
                    auto after = [&](int n) -> Strip& {
                        return n >= 0 && pending(sequence) ? spares[spare_of[n]] : state[strip];
                    };
                    float unwanted[STRIP];
                    step(after(parent(sequence, node)), after(node), gates[node - first],
                         mixed_of(sequence, node, head % KEY_HEADS),
                         mixed_of(sequence, node, KEY_HEADS + head % KEY_HEADS),
                         mixed_of(sequence, node, 2 * KEY_HEADS + head) + strip * STRIP,
                         out ? out_of(sequence, node, head) + strip * STRIP : unwanted,
                         node == 0 && sequence.rows >= PREFETCH_ROWS ? state + strip + 1 : nullptr);
                }
            for (int node = first; out && node < first + count; node++) {
                if (node + ROWS_AHEAD < sequence.rows)
                    prefetch<DIM * sizeof(float)>(z_of(sequence, node + ROWS_AHEAD, head));
                float* result = out_of(sequence, node, head);
                const float* z = z_of(sequence, node, head);
                rms_norm<DIM>(result, norm, Shape::EPS, result);
                for (int d = 0; d < DIM; d += LANES)
                    store(result + d, load<Floats>(result + d) * silu(load<Floats>(z + d)));
            }
        }
    }

    // Each node of a tree gets a strip to leave its state in. A last child overwrites its parent's.
    void assign_spares(const luce_sequence& sequence, int* spare_of) const {
        int last_child[TREE_ROWS], used = 0;
        for (int node = 0; node < sequence.rows; node++)
            if (parent(sequence, node) >= 0) last_child[parent(sequence, node)] = node;
        for (int node = 0; node < sequence.rows; node++) {
            int above = parent(sequence, node);
            spare_of[node] = above >= 0 && last_child[above] == node ? spare_of[above] : used++;
        }
    }

    struct Gates {
        float keep, beta;
    };

    Gates gates_of(const luce_sequence& sequence, int node, int head) const {
        float beta = input(sequence, node)[BETA_AT + head], alpha = input(sequence, node)[ALPHA_AT + head];
        if (pending(sequence)) {
            logged(sequence, node)[BETA_AT + head] = beta;
            logged(sequence, node)[ALPHA_AT + head] = alpha;
        }
        return {exp(splat(decay[head] * softplus(alpha + step_bias[head])))[0], 1 / (1 + expf(-beta))};
    }

    // One token through one strip. `to` may be `from`. `ahead`, if any, is fetched meanwhile.
    static void step(const Strip& from, Strip& to, Gates gates, const float* q, const float* k, const float* v,
                     float* result, const Strip* ahead) {
        Floats recalled[CHAINS][STRIP_VECTORS] = {}, read[CHAINS][STRIP_VECTORS] = {}, update[STRIP_VECTORS];
        for (int d = 0; d < DIM; d += CHAINS)
            UNROLL for (int c = 0; c < CHAINS; c++)
                UNROLL for (int i = 0; i < STRIP_VECTORS; i++)
                    recalled[c][i] = mul_add(load_in_order<Floats>(&from[d + c][i]), splat(k[d + c]), recalled[c][i]);
        UNROLL for (int i = 0; i < STRIP_VECTORS; i++)
            update[i] = (load<Floats>(v + i * LANES) - joined(recalled, i) * gates.keep) * gates.beta;
        for (int d = 0; d < DIM; d += CHAINS)
            UNROLL for (int c = 0; c < CHAINS; c++) {
                if (c == 0 && ahead) prefetch<CHAINS * STRIP * sizeof(float)>((*ahead)[d]);
                Floats key = splat(k[d + c]), query = splat(q[d + c]);
                UNROLL for (int i = 0; i < STRIP_VECTORS; i++) {
                    Floats next = mul_add(key, update[i], from[d + c][i] * gates.keep);
                    to[d + c][i] = next;
                    read[c][i] = mul_add(next, query, read[c][i]);
                }
            }
        UNROLL for (int i = 0; i < STRIP_VECTORS; i++) store(result + i * LANES, joined(read, i));
    }

    static LUCE_INLINE Floats joined(const Floats (&chains)[CHAINS][STRIP_VECTORS], int i) {
        Floats sum = chains[0][i];
        UNROLL for (int c = 1; c < CHAINS; c++) sum += chains[c][i];
        return sum;
    }
};
