// The sequential half of the chunked form (delta_chunks.h): carries the state through a chain's prepared chunks.
//
// Layout: a warp holds 16 columns of a head's state as the rows of fp32 MMA accumulators. They are rounded to fp16 only
// as GEMM operands, so the rounding is never stored in the state. The output is laid out as delta_recurrent.h's.
// Work: a block's warps belong to one head of one sequence. Each chunk, with the block's columns of its values, passes
// through a cp.async pipeline of STAGES stages.
#pragma once
#include "gpu/tiles/delta_chunks.h"

template <class Spec>
struct DeltaChunkScan {
    using Shape = typename Spec::Shape;
    using Layer = LinearAttention<Shape>;
    using Record = DeltaInputs<Shape>;
    static constexpr int DIM = Shape::KEY_DIM;
    static constexpr int N = CHUNK_TOKENS;
    static constexpr int COLUMNS = Layout::COLUMNS;
    static constexpr int ACC_SIZE = Layout::ACC_SIZE;
    static constexpr int STAGES = Spec::STAGES;
    static constexpr int BLOCK_COLUMNS = 16 * Spec::WARPS;
    static constexpr int SEQUENCE_BLOCKS = Layer::VALUE_SIZE / BLOCK_COLUMNS;
    using Prepared = PreparedChunk<Shape>;
    using Vectors = ChunkVectors<DIM>;

    struct Stage {
        Vectors vectors;
        ChunkFactors factors;
        float values[N][BLOCK_COLUMNS + 4];
    };

    static constexpr int THREADS = 32 * Spec::WARPS;
    static constexpr int SHARED_BYTES = STAGES * sizeof(Stage);

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) {
        return bound.tokens > Shape::CHUNKED_THRESHOLD ? bound.sequences * SEQUENCE_BLOCKS : 0;
    }

    // The accumulators of the warp's 16 state columns by WIDTH tokens, or by WIDTH key dimensions.
    template <int WIDTH>
    struct Accumulators {
        float acc[WIDTH / COLUMNS][ACC_SIZE] = {};

        // Calls visit(value, state column within the block, token or key dimension).
        template <class Visit>
        DEVICE void for_each(Visit visit) {
            UNROLL for (int g = 0; g < WIDTH / COLUMNS; g++)
                UNROLL for (int i = 0; i < ACC_SIZE; i++)
                    visit(acc[g][i], 16 * warp_index() + Layout::row(Layout::lane_row_of_acc(i)),
                          g * COLUMNS + Layout::column_of_acc(i));
        }
    };

    // Returns 16 key dimensions of the state in fp16. Nothing bounds Mamba-2's state, so it saturates.
    static DEVICE FragmentA state_fragment(const Accumulators<DIM>& state, int k_step) {
        if constexpr (!Shape::IS_MAMBA) return accumulators_to_fragment_a(state.acc, k_step);
        Accumulators<16> clamped;
        UNROLL for (int g = 0; g < 16 / COLUMNS; g++)
            UNROLL for (int i = 0; i < ACC_SIZE; i++)
                clamped.acc[g][i] = clamp_to_fp16(state.acc[k_step * 16 / COLUMNS + g][i]);
        return accumulators_to_fragment_a(clamped.acc, 0);
    }

    // Takes the state through one chunk, and returns the chunk's outputs. The symbols are those of delta_chunks.h.
    static DEVICE Accumulators<N> advance(Accumulators<DIM>& state, const Stage& stage, int tokens) {
        const Vectors& vectors = stage.vectors;
        const ChunkFactors& factors = stage.factors;
        Accumulators<N> residuals, out, updates;
        // S^T k and S^T q.
        UNROLL for (int k_step = 0; k_step < DIM / 16; k_step++) {
            FragmentA a = state_fragment(state, k_step);
            if constexpr (!Shape::IS_MAMBA) gemm_fp16(residuals.acc, a, vectors.keys + 32 * k_step, Vectors::STRIDE);
            gemm_fp16(out.acc, a, vectors.queries + 32 * k_step, Vectors::STRIDE);
        }
        if constexpr (Shape::IS_MAMBA) {
            updates.for_each(
                [&](float& value, int column, int t) { value = t < tokens ? stage.values[t][column] : 0.f; });
        } else {
            // U = T (v - G S^T k).
            residuals.for_each([&](float& value, int column, int t) {
                value = t < tokens ? fmaf(-factors.decay_from_start[t], value, stage.values[t][column]) : 0.f;
            });
            gemm_fp16(updates.acc, accumulators_to_fragment_a(residuals.acc, 0), factors.t, ChunkFactors::STRIDE);
        }
        // o = G S^T q + P U.
        out.for_each([&](float& value, int, int t) { value *= factors.decay_from_start[t]; });
        gemm_fp16(out.acc, accumulators_to_fragment_a(updates.acc, 0), factors.p, ChunkFactors::STRIDE);
        // S = G(15) S + sum of D(15, j) k(j) U(j)^T.
        updates.for_each([&](float& value, int, int t) { value *= factors.decay_to_end[t]; });
        state.for_each([&](float& value, int, int) { value *= factors.decay_from_start[N - 1]; });
        gemm_fp16_transposed(state.acc, accumulators_to_fragment_a(updates.acc, 0), vectors.keys, Vectors::STRIDE);
        return out;
    }

    // Returns a copier of one member of consecutive prepared chunks.
    template <class Member>
    static DEVICE StridedCopier<THREADS, sizeof(Member)> copier_of(const Member& first) {
        return {reinterpret_cast<const uint8_t*>(&first), sizeof(Member), sizeof(Prepared)};
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        const int index = item / SEQUENCE_BLOCKS;
        const int first_column = item % SEQUENCE_BLOCKS * BLOCK_COLUMNS;
        if (index >= pass.counts().sequences || !uses_chunked_form<Shape>(pass.sequences[index])) return wait();
        const luce_sequence sequence = pass.sequences[index];
        const int first_chunk = PreparedChunks<Shape>::first(sequence);
        float* stored = operands.states.column(sequence, first_column);
        Accumulators<DIM> state;
        if (sequence.cached > 0)
            state.for_each([&](float& value, int column, int key) { value = stored[column * DIM + key]; });
        wait();

        Stage* stages = reinterpret_cast<Stage*>(shared_memory());
        const float* values = operands.records.of(sequence) + Layer::VALUES_OFFSET + first_column;
        const int head = first_column / Shape::VALUE_DIM;
        const Prepared& prepared = *operands.chunks.of(head, first_chunk);
        auto vectors = copier_of(prepared.vectors);
        auto factors = copier_of(prepared.factors[head % Shape::CHUNK_HEADS]);
        auto fetch = [&](int chunk) {
            Stage& stage = stages[unsigned(chunk) % STAGES];
            if (chunk * N < sequence.token_count) {
                vectors.copy_next(reinterpret_cast<uint8_t*>(&stage.vectors));
                factors.copy_next(reinterpret_cast<uint8_t*>(&stage.factors));
            }
            UNROLL for (int first = 0; first < N * BLOCK_COLUMNS; first += 4 * THREADS) {
                int token = (first + 4 * threadIdx.x) / BLOCK_COLUMNS;
                int column = 4 * threadIdx.x % BLOCK_COLUMNS;
                if (chunk * N + token < sequence.token_count)
                    async_copy_16(&stage.values[token][column],
                                  values + size_t(chunk * N + token) * Record::FLOATS + column);
            }
            async_commit_group();
        };
        for (int chunk = 0; chunk < STAGES - 1; chunk++) fetch(chunk);
        for (int chunk = 0; chunk * N < sequence.token_count; chunk++) {
            async_wait_group<STAGES - 2>();
            __syncthreads();  // this chunk has arrived, and every warp is done with the previous one
            fetch(chunk + STAGES - 1);
            int tokens = sequence.token_count - chunk * N;
            float* out =
                operands.out + size_t(sequence.first_token + chunk * N) * Layer::VALUE_SIZE + first_column;
            advance(state, stages[unsigned(chunk) % STAGES], tokens).for_each([&](float value, int column, int t) {
                if (t < tokens) out[t * Layer::VALUE_SIZE + column] = value;
            });
        }
        state.for_each([&](float value, int column, int key) { stored[column * DIM + key] = value; });
    }
};
