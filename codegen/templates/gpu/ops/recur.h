// The delta rule, token by token, with the state in registers: out is [row][VALUE_HEADS * HEAD_DIM] floats.
//
// The columns of a head's state are independent. A warp owns 4 * COLUMNS of them; the eight lanes that lie four apart
// share COLUMNS, each with an eighth of the keys, so neighbours read the same keys from shared memory. A block's WORKERS
// warps belong to one head of one sequence, whose records are staged a chunk at a time.
//
// A chain leaves its state and history behind. A pending tree leaves nothing: a node that does not follow its parent
// starts again from the committed state and replays its ancestors. A commit replays a path from the log as a chain.
// All three take the same update(), so their states agree to the bit. Of a long chain, only the history is kept here.
#pragma once
#include "gpu/tiles/delta.h"

template <class Spec>
struct Recur {
    using Shape = typename Spec::Shape;
    using Record = Records<Shape>;
    static constexpr int DIM = Shape::HEAD_DIM, COLUMNS = Spec::COLUMNS, QUADS = DIM / 32, CHUNK = Spec::CHUNK;
    static constexpr int HEAD_WARPS = DIM / (4 * COLUMNS), BLOCK_COLUMNS = Spec::WORKERS * 4 * COLUMNS;
    static constexpr int HEAD_BLOCKS = HEAD_WARPS / Spec::WORKERS, SEQUENCE_BLOCKS = Shape::VALUE_HEADS * HEAD_BLOCKS;
    // A staged token: q | k | the block's columns of v | gates.
    static constexpr int TOKEN_FLOATS = 2 * DIM + BLOCK_COLUMNS + 4;
    // Two chunks of tokens, then a tree's rows: every branch would wait for those, one after another.
    static constexpr int RING_BYTES = 2 * CHUNK * TOKEN_FLOATS * 4, SHARED_BYTES = RING_BYTES + LUCE_MAX_TREE_ROWS * sizeof(luce_row);
    static constexpr int THREADS = 32 * Spec::WARPS;
    static_assert(HEAD_WARPS % Spec::WORKERS == 0);
    using Four = Pack<float, 4>;
    using Own = Pack<float, COLUMNS>;

    struct Operands {
        float* out;
        States<Shape> states;
        History<Shape> history;
        Record records;
    };

    static LUCE_INLINE int items(const Counts& bound) { return bound.sequences * SEQUENCE_BLOCKS; }

    static DEVICE int own_column() { return (4 * warp_index() + lane_index() % 4) * COLUMNS; }
    static DEVICE int own_key(int quad) { return 32 * quad + lane_index() / 4 * 4; }

    struct Token {
        const float *q, *k, *v, *gates;
    };

    // This lane's eighth of a vector of keys.
    struct Share {
        Four at[QUADS];

        static DEVICE Share load(const float* vector) {
            Share share;
            UNROLL for (int n = 0; n < QUADS; n++) share.at[n] = Four::load(vector + own_key(n));
            return share;
        }

        DEVICE Four& operator[](int quad) { return at[quad]; }
        DEVICE const Four& operator[](int quad) const { return at[quad]; }
    };

    // What a token does to the state.
    struct Change {
        Share k;
        Own v;
        Pack<float, 2> gates;  // decay and beta

        DEVICE explicit Change(const Token& token)
            : k(Share::load(token.k)), v(Own::load(token.v + own_column())), gates(Pack<float, 2>::load(token.gates)) {}
    };

    struct State {
        Share at[COLUMNS];

        // Each column's product with a vector of keys.
        DEVICE Own times(const Share& vector) const {
            Own dots;
            UNROLL for (int c = 0; c < COLUMNS; c++) {
                Four sums = {};
                UNROLL for (int n = 0; n < QUADS; n++)
                    UNROLL for (int i = 0; i < 4; i++) sums[i] = fmaf(at[c][n][i], vector[n][i], sums[i]);
                dots[c] = warp_sum<32, 4>((sums[0] + sums[1]) + (sums[2] + sums[3]));
            }
            return dots;
        }

        DEVICE void update(const Change& change, const Own& recalled) {
            UNROLL for (int c = 0; c < COLUMNS; c++) {
                float amount = change.gates[1] * fmaf(-change.gates[0], recalled[c], change.v[c]);
                UNROLL for (int n = 0; n < QUADS; n++)
                    UNROLL for (int i = 0; i < 4; i++) at[c][n][i] = fmaf(change.k[n][i], amount, change.gates[0] * at[c][n][i]);
            }
        }
    };

    // The sequence's blocks share out the channels. A thread reads an age before it overwrites it.
    template <class RecordOf>
    static DEVICE void advance_history(const Operands& operands, const luce_sequence& sequence, int block, RecordOf record_of) {
        constexpr int LENGTH = History<Shape>::LENGTH;
        for (int channel = block * THREADS + threadIdx.x; channel < Record::CHANNELS; channel += SEQUENCE_BLOCKS * THREADS) {
            float kept[LENGTH];
            UNROLL for (int age = 0; age < LENGTH; age++) {
                int i = sequence.rows - LENGTH + age;
                const float* from = i >= 0 ? record_of(i) + Record::RAW_AT : operands.history.of(sequence, LENGTH + i);
                kept[age] = i >= 0 || sequence.cached > 0 ? from[channel] : 0.f;
            }
            UNROLL for (int age = 0; age < LENGTH; age++) operands.history.of(sequence, age)[channel] = kept[age];
        }
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        if (item >= items(pass.counts())) return wait();
        const luce_sequence sequence = pass.sequences[item / SEQUENCE_BLOCKS];
        const luce_row* rows = pass.rows + sequence.first_row;
        const int block = item % SEQUENCE_BLOCKS, head = block / HEAD_BLOCKS, key_head = head % Shape::KEY_HEADS;
        const bool is_tree = !Spec::COMMIT && sequence.log_row >= 0;

        const bool is_long = is_long_chain<Shape>(sequence), has_work = warp_index() < Spec::WORKERS;
        float* stored = operands.states.column(sequence, block * BLOCK_COLUMNS + own_column());
        State committed = {};
        if (sequence.cached > 0 && has_work && !is_long) {
            UNROLL for (int c = 0; c < COLUMNS; c++) committed.at[c] = Share::load(stored + c * DIM);
        }
        luce_row* nodes = reinterpret_cast<luce_row*>(shared_memory() + RING_BYTES);
        if (is_tree)
            for (int i = threadIdx.x; i < sequence.rows; i += THREADS) nodes[i] = rows[i];
        wait();

        auto record_of = [&](int i) { return operands.records.of(sequence) + size_t(Spec::COMMIT ? rows[i].node : i) * Record::FLOATS; };
        auto logged = [&](int i) {
            const float* record = record_of(i);
            return Token{record + key_head * DIM, record + Record::KEYS_AT + key_head * DIM,
                         record + Record::VALUES_AT + block * BLOCK_COLUMNS, record + Record::GATES_AT + 4 * head};
        };
        auto place = [&](int i) { return reinterpret_cast<float*>(shared_memory()) + unsigned(i) % (2 * CHUNK) * TOKEN_FLOATS; };
        auto staged = [&](int i) { return Token{place(i), place(i) + DIM, place(i) + 2 * DIM, place(i) + 2 * DIM + BLOCK_COLUMNS}; };
        auto fetch = [&](int first) {
            for (int i = first + warp_index(); i < min(first + CHUNK, sequence.rows); i += Spec::WARPS) {
                Token from = logged(i);
                UNROLL for (int start = 0; start < TOKEN_FLOATS; start += 128) {
                    int at = start + 4 * lane_index();
                    const float* source = at < DIM ? from.q + at : at < 2 * DIM ? from.k + (at - DIM)
                                          : at < 2 * DIM + BLOCK_COLUMNS ? from.v + (at - 2 * DIM) : from.gates;
                    if (at < TOKEN_FLOATS) copy_16(place(i) + at, source);
                }
            }
            close_copies();
        };

        State state = committed;
        // Rows that each follow the one before. A row's output and the next row's recall read the same state, so their
        // sums cross the lanes together.
        auto take = [&](int first, int end) {
            Change change(staged(first));
            Own recalled = state.times(change.k);
            _Pragma("unroll 2") for (int i = first; i < end; i++) {
                state.update(change, recalled);
                change = Change(staged(min(i + 1, end - 1)));
                recalled = state.times(change.k);
                if constexpr (!Spec::COMMIT) {
                    Own out = state.times(Share::load(staged(i).q));
                    float* to = operands.out + size_t(sequence.first_row + i) * Shape::VALUE_HEADS * DIM + block * BLOCK_COLUMNS;
                    if (lane_index() < 4) out.store(to + own_column());
                }
            }
        };
        auto go_back_to = [&](int node, int first_staged) {
            state = committed;
            for (int word = 0; 32 * word <= node; word++)
                for (uint32_t left = nodes[node].lineage[word]; left; left &= left - 1) {
                    int ancestor = 32 * word + __ffs(left) - 1;
                    Change change = ancestor >= first_staged ? Change(staged(ancestor)) : Change(logged(ancestor));
                    state.update(change, state.times(change.k));
                }
        };
        if (!is_long) fetch(0);
        if (!is_tree) advance_history(operands, sequence, block, record_of);
        if (is_long) return;
        for (int first = 0; first < sequence.rows; first += CHUNK) {
            await_copies<0>();
            __syncthreads();  // this chunk has arrived, and the one before it is done with
            fetch(first + CHUNK);
            int end = has_work ? min(first + CHUNK, sequence.rows) : first;
            int first_staged = end == sequence.rows ? first - CHUNK : first;  // no later chunk replaces the one before the last
            for (int start = first, stop; start < end; start = stop) {
                if (is_tree && nodes[start].parent != start - 1) go_back_to(nodes[start].parent, first_staged);
                for (stop = is_tree ? start + 1 : end; stop < end && nodes[stop].parent == stop - 1;) stop++;
                take(start, stop);
            }
        }
        if (is_tree || !has_work) return;
        UNROLL for (int c = 0; c < COLUMNS; c++)
            UNROLL for (int n = 0; n < QUADS; n++) state.at[c][n].store(stored + c * DIM + own_key(n));
    }
};
