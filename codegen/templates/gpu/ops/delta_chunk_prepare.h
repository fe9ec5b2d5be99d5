// The parallel half of the chunked form (delta_chunks.h): computes T, P and the decays of every chunk.
//
// Work: a block is one warp, and takes one chunk of CHUNK_HEADS value heads. It builds the PreparedChunk in shared
// memory, and then copies it out. T comes from forward substitution, with one lane for each of its columns.
#pragma once
#include "gpu/tiles/delta_chunks.h"

template <class Spec>
struct DeltaChunkPrepare {
    using Shape = typename Spec::Shape;
    using Layer = LinearAttention<Shape>;
    using Record = DeltaInputs<Shape>;
    static constexpr int DIM = Shape::KEY_DIM, N = CHUNK_TOKENS, HEADS = Shape::CHUNK_HEADS;
    static constexpr int CHUNK_BLOCKS = Shape::VALUE_HEADS / HEADS;
    using Prepared = PreparedChunk<Shape>;
    using Vectors = ChunkVectors<DIM>;

    struct HeadGates {
        float log_decay[N], beta[N], skip[N];  // log_decay is log G(t)
    };

    struct Shared {
        Prepared chunk;
        float key_dots[N][N];  // D(t, j) k(t).k(j)
        HeadGates gates[HEADS];
    };

    static constexpr int THREADS = 32, SHARED_BYTES = sizeof(Shared);

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) {
        return PreparedChunks<Shape>::max_chunks(bound.tokens) * CHUNK_BLOCKS;
    }

    // Tokens beyond the chain's end are zero padding, which neither decays nor changes the state.
    static DEVICE void load_vectors(uint8_t* vectors, const float* first_token, int tokens) {
        constexpr int PER_TOKEN = DIM / 4;
        UNROLL for (int first = 0; first < N * PER_TOKEN; first += 32) {
            int token = (first + lane_index()) / PER_TOKEN;
            int dim = (first + lane_index()) % PER_TOKEN * 4;
            Pack<float, 4> values = {};
            if (token < tokens) values = Pack<float, 4>::load(first_token + token * Record::FLOATS + dim);
            Pack<uint32_t, 2>{pack_fp16x2(values[0], values[1]), pack_fp16x2(values[2], values[3])}.store(
                vectors + token * Vectors::STRIDE + 2 * dim);
        }
    }

    // A lane has the gates of one token. The second half of the warp repeats the first.
    static DEVICE void accumulate_decays(const Gates& gates, HeadGates& head, ChunkFactors& factors) {
        const int token = lane_index() % N;
        // A butterfly prefix sum of the log decays: each round adds the total of the preceding group of tokens.
        float prefix = gates.log_decay, total = prefix;
        UNROLL for (int mask = 1; mask < N; mask *= 2) {
            float other = shuffle_xor(total, mask);
            prefix += token & mask ? other : 0.f;
            total += other;
        }
        if (lane_index() >= N) return;
        head.log_decay[token] = prefix;
        head.beta[token] = gates.beta;
        head.skip[token] = gates.diagonal;
        factors.decay_from_start[token] = __expf(prefix);
        factors.decay_to_end[token] = __expf(fminf(total - prefix, 0.f)) * (Shape::IS_MAMBA ? gates.beta : 1.f);
    }

    // The products vectors(t).k(j).
    struct KeyDots {
        float dots[N / Layout::COLUMNS][Layout::ACC_SIZE] = {};

        DEVICE KeyDots(const uint8_t* vectors, const uint8_t* keys) {
            UNROLL for (int k_step = 0; k_step < DIM / 16; k_step++) {
                Pack<uint32_t, 4> regs;
                UNROLL for (int reg = 0; reg < 4; reg++)
                    regs[reg] = *reinterpret_cast<const uint32_t*>(
                        vectors + Layout::row(Layout::lane_row_of_a(reg)) * Vectors::STRIDE + 32 * k_step +
                        Layout::byte_of_a(reg));
                gemm_fp16(dots, make_fragment_a(regs), keys + 32 * k_step, Vectors::STRIDE);
            }
        }

        // Calls visit(t, j, value) with D(t, j) times the product, or with zero where j > t.
        template <class Visit>
        DEVICE void for_each_decayed(const HeadGates& gates, Visit visit) const {
            UNROLL for (int g = 0; g < N / Layout::COLUMNS; g++)
                UNROLL for (int i = 0; i < Layout::ACC_SIZE; i++) {
                    int t = Layout::row(Layout::lane_row_of_acc(i));
                    int j = g * Layout::COLUMNS + Layout::column_of_acc(i);
                    visit(t, j, j <= t ? dots[g][i] * __expf(gates.log_decay[t] - gates.log_decay[j]) : 0.f);
                }
        }
    };

    static DEVICE uint16_t& entry(uint8_t* square, int t, int j) {
        return reinterpret_cast<uint16_t*>(square + t * ChunkFactors::STRIDE)[j];
    }

    static DEVICE void solve_for_t(Shared& shared) {
        static_assert(HEADS == 1);
        const uint8_t* keys = shared.chunk.vectors.keys;
        KeyDots(keys, keys).for_each_decayed(shared.gates[0],
                                             [&](int t, int j, float value) { shared.key_dots[t][j] = value; });
        __syncthreads();
        if (lane_index() >= N) return;
        float column[N];
        UNROLL for (int t = 0; t < N; t++) {
            float sum = t == lane_index();
            UNROLL for (int j = 0; j < t; j++) sum = fmaf(-shared.key_dots[t][j], column[j], sum);
            column[t] = shared.gates[0].beta[t] * sum;
            entry(shared.chunk.factors[0].t, t, lane_index()) = to_fp16(column[t]);
        }
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        const int first_head = item % CHUNK_BLOCKS * HEADS;
        const int batch_chunk = item / CHUNK_BLOCKS;
        int chunk = batch_chunk;
        const luce_sequence& sequence =
            pass.find_sequence(chunk, [&](int s) { return PreparedChunks<Shape>::first(pass.sequences[s]); });
        wait();
        if (chunk >= PreparedChunks<Shape>::count(sequence)) return;

        Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
        Vectors& vectors = shared.chunk.vectors;
        const float* records = operands.records.of(sequence) + size_t(chunk) * N * Record::FLOATS;
        const int tokens = sequence.token_count - chunk * N, token = lane_index() % N;
        const Gates* token_gates =
            reinterpret_cast<const Gates*>(records + token * Record::FLOATS + Record::GATES_OFFSET);
        Gates gates[HEADS];
        UNROLL for (int h = 0; h < HEADS; h++) gates[h] = token < tokens ? token_gates[first_head + h] : Gates{};
        const float* key_head = records + Layer::key_head_of(first_head) * DIM;
        load_vectors(vectors.queries, key_head + Layer::QUERIES_OFFSET, tokens);
        load_vectors(vectors.keys, key_head + Layer::KEYS_OFFSET, tokens);
        UNROLL for (int h = 0; h < HEADS; h++) accumulate_decays(gates[h], shared.gates[h], shared.chunk.factors[h]);
        __syncthreads();

        const KeyDots query_dots(vectors.queries, vectors.keys);
        UNROLL for (int h = 0; h < HEADS; h++) {
            const HeadGates& head = shared.gates[h];
            query_dots.for_each_decayed(head, [&](int t, int j, float value) {
                if (Shape::IS_MAMBA) value = clamp_to_fp16(fmaf(value, head.beta[j], t == j ? head.skip[t] : 0.f));
                entry(shared.chunk.factors[h].p, t, j) = to_fp16(value);
            });
        }
        if constexpr (!Shape::IS_MAMBA) solve_for_t(shared);
        __syncthreads();
        uint4* out = reinterpret_cast<uint4*>(operands.chunks.of(first_head, batch_chunk));
        for (int i = lane_index(); i < int(sizeof(Prepared)) / 16; i += 32) out[i] = dynamic_shared[i];
    }
};
