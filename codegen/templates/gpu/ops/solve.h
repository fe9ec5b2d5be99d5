// Prepares the chunks of long chains (chunks.h) from their records. A block is one warp, and takes one chunk of one
// value head: it builds the chunk in shared memory, with a lane for each column of T, and then writes it out.
#pragma once
#include "gpu/tiles/chunks.h"

template <class Spec>
struct Solve {
    using Shape = typename Spec::Shape;
    using Record = Records<Shape>;
    static constexpr int DIM = Shape::HEAD_DIM, N = CHUNK_TOKENS;
    using Prepared = Chunk<DIM>;

    struct Shared {
        Prepared chunk;
        float recalls[N][N];  // D(t, j) k(t).k(j)
        float log_decay[N], beta[N];
    };

    static constexpr int THREADS = 32, SHARED_BYTES = sizeof(Shared);

    struct Operands {
        Chunks<Shape> chunks;
        Record records;
    };

    static LUCE_INLINE int items(const Counts& bound) { return Chunks<Shape>::most(bound.rows) * Shape::VALUE_HEADS; }

    // Tokens beyond the chain are zeros that neither decay nor change the state.
    static DEVICE void gather(Shared& shared, const float* records, int tokens, int head) {
        constexpr int PER_TOKEN = DIM / 4;
        UNROLL for (int side = 0; side < 2; side++)
            UNROLL for (int first = 0; first < N * PER_TOKEN; first += 32) {
                int token = (first + lane_index()) / PER_TOKEN, at = (first + lane_index()) % PER_TOKEN * 4;
                Pack<float, 4> values = {};
                if (token < tokens) values = Pack<float, 4>::load(records + token * Record::FLOATS + side * Record::KEYS_AT + head % Shape::KEY_HEADS * DIM + at);
                Pack<uint32_t, 2>{pack_halves(values[0], values[1]), pack_halves(values[2], values[3])}.store(
                    (side ? shared.chunk.keys : shared.chunk.queries) + token * Prepared::STRIDE + 2 * at);
            }
        int token = lane_index() % N;
        Gates gates = token < tokens ? *reinterpret_cast<const Gates*>(records + token * Record::FLOATS + Record::GATES_AT + 4 * head) : Gates{};
        // A running sum, by halves: each round adds the total of the block of tokens just before.
        float so_far = gates.log_decay, total = so_far;
        UNROLL for (int mask = 1; mask < N; mask *= 2) {
            float other = shuffle_xor(total, mask);
            so_far += token & mask ? other : 0.f;
            total += other;
        }
        if (lane_index() >= N) return;
        shared.log_decay[token] = so_far, shared.beta[token] = gates.beta;
        shared.chunk.from_start[token] = __expf(so_far), shared.chunk.to_end[token] = __expf(fminf(total - so_far, 0.f));
    }

    // Calls store(t, j, value) with D(t, j) vectors(t).k(j), or with zero where j > t.
    template <class Store>
    static DEVICE void meet_keys(const Shared& shared, const uint8_t* vectors, Store store) {
        float dots[N / Layout::GROUP][Layout::SUMS] = {};
        UNROLL for (int step = 0; step < DIM / 16; step++) {
            Pack<uint32_t, 4> words;
            UNROLL for (int word = 0; word < 4; word++)
                words[word] = *reinterpret_cast<const uint32_t*>(vectors + Layout::row(Layout::own_of_word(word)) * Prepared::STRIDE + 32 * step + Layout::byte_of_word(word));
            add_product(dots, make_rows(words), shared.chunk.keys + 32 * step, Prepared::STRIDE);
        }
        UNROLL for (int g = 0; g < N / Layout::GROUP; g++)
            UNROLL for (int i = 0; i < Layout::SUMS; i++) {
                int t = Layout::row(Layout::own_of_sum(i)), j = g * Layout::GROUP + Layout::column_of_sum(i);
                store(t, j, j <= t ? dots[g][i] * __expf(shared.log_decay[t] - shared.log_decay[j]) : 0.f);
            }
    }

    static DEVICE uint16_t& entry(uint8_t* square, int t, int j) { return reinterpret_cast<uint16_t*>(square + t * Prepared::SQUARE_STRIDE)[j]; }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        const int head = item % Shape::VALUE_HEADS, number = item / Shape::VALUE_HEADS;
        int chunk = number;
        const luce_sequence& sequence = pass.sequence_holding(chunk, [&](int s) { return Chunks<Shape>::first(pass.sequences[s]); });
        wait();
        if (chunk >= Chunks<Shape>::count(sequence)) return;

        Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
        gather(shared, operands.records.of(sequence) + size_t(chunk) * N * Record::FLOATS, sequence.rows - chunk * N, head);
        __syncthreads();
        meet_keys(shared, shared.chunk.keys, [&](int t, int j, float value) { shared.recalls[t][j] = value; });
        meet_keys(shared, shared.chunk.queries, [&](int t, int j, float value) { entry(shared.chunk.p, t, j) = to_half(value); });
        __syncthreads();
        if (lane_index() < N) {
            float column[N];
            UNROLL for (int t = 0; t < N; t++) {
                float sum = t == lane_index();
                UNROLL for (int j = 0; j < t; j++) sum = fmaf(-shared.recalls[t][j], column[j], sum);
                column[t] = shared.beta[t] * sum;
                entry(shared.chunk.t, t, lane_index()) = to_half(column[t]);
            }
        }
        __syncthreads();
        uint4* out = reinterpret_cast<uint4*>(operands.chunks.of(head, number));
        for (int i = lane_index(); i < int(sizeof(Prepared)) / 16; i += 32) out[i] = dynamic_shared[i];
    }
};
