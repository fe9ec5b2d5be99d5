// Takes the state of each long chain through its chunks (chunks.h), and writes the outputs as recur.h does.
//
// A warp holds 16 columns of a head's state as the rows of its sums, in floats; products read them rounded to halves.
// A block's warps belong to one head of one sequence. Each chunk, with the block's columns of its values, passes
// through a ring of stages in shared memory.
#pragma once
#include "gpu/tiles/chunks.h"

template <class Spec>
struct Scan {
    using Shape = typename Spec::Shape;
    using Record = Records<Shape>;
    static constexpr int DIM = Shape::HEAD_DIM, N = CHUNK_TOKENS, GROUP = Layout::GROUP, SUMS = Layout::SUMS, STAGES = Spec::STAGES;
    static constexpr int BLOCK_COLUMNS = 16 * Spec::WARPS, SEQUENCE_BLOCKS = Shape::VALUE_HEADS * DIM / BLOCK_COLUMNS;
    using Prepared = Chunk<DIM>;

    struct Stage {
        Prepared chunk;
        float values[N][BLOCK_COLUMNS + 4];
    };

    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = STAGES * sizeof(Stage);

    struct Operands {
        float* out;
        States<Shape> states;
        Chunks<Shape> chunks;
        Record records;
    };

    static LUCE_INLINE int items(const Counts& bound) { return bound.rows > Shape::LONG_CHAIN ? bound.sequences * SEQUENCE_BLOCKS : 0; }

    // The warp's 16 columns by WIDTH tokens or keys.
    template <int WIDTH>
    struct Sums {
        float at[WIDTH / GROUP][SUMS] = {};

        // Calls visit(sum, column of the state within the block, token or key).
        template <class Visit>
        DEVICE void each(Visit visit) {
            UNROLL for (int g = 0; g < WIDTH / GROUP; g++)
                UNROLL for (int i = 0; i < SUMS; i++)
                    visit(at[g][i], 16 * warp_index() + Layout::row(Layout::own_of_sum(i)), g * GROUP + Layout::column_of_sum(i));
        }
    };

    static DEVICE Sums<N> advance(Sums<DIM>& state, const Stage& stage, int tokens) {
        const Prepared& chunk = stage.chunk;
        Sums<N> errors, out, changes;
        UNROLL for (int step = 0; step < DIM / 16; step++) {
            Rows rows = sums_as_rows(state.at, step);
            add_product(errors.at, rows, chunk.keys + 32 * step, Prepared::STRIDE);
            add_product(out.at, rows, chunk.queries + 32 * step, Prepared::STRIDE);
        }
        errors.each([&](float& sum, int column, int t) { sum = t < tokens ? fmaf(-chunk.from_start[t], sum, stage.values[t][column]) : 0.f; });
        add_product(changes.at, sums_as_rows(errors.at, 0), chunk.t, Prepared::SQUARE_STRIDE);
        out.each([&](float& sum, int, int t) { sum *= chunk.from_start[t]; });
        add_product(out.at, sums_as_rows(changes.at, 0), chunk.p, Prepared::SQUARE_STRIDE);
        changes.each([&](float& sum, int, int t) { sum *= chunk.to_end[t]; });
        state.each([&](float& sum, int, int) { sum *= chunk.from_start[N - 1]; });
        add_transposed_product(state.at, sums_as_rows(changes.at, 0), chunk.keys, Prepared::STRIDE);
        return out;
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        const int index = item / SEQUENCE_BLOCKS, first_column = item % SEQUENCE_BLOCKS * BLOCK_COLUMNS;
        if (index >= pass.counts().sequences || !is_long_chain<Shape>(pass.sequences[index])) return wait();
        const luce_sequence sequence = pass.sequences[index];
        const int first_chunk = Chunks<Shape>::first(sequence);
        float* stored = operands.states.column(sequence, first_column);
        Sums<DIM> state;
        if (sequence.cached > 0) state.each([&](float& sum, int column, int key) { sum = stored[column * DIM + key]; });
        wait();

        Stage* ring = reinterpret_cast<Stage*>(shared_memory());
        const float* values = operands.records.of(sequence) + Record::VALUES_AT + first_column;
        RunCopier<THREADS, sizeof(Prepared)> chunks(reinterpret_cast<const uint8_t*>(operands.chunks.of(first_column / DIM, first_chunk)), sizeof(Prepared), sizeof(Prepared));
        auto fetch = [&](int chunk) {
            Stage& stage = ring[unsigned(chunk) % STAGES];
            if (chunk * N < sequence.rows) chunks.copy_next(reinterpret_cast<uint8_t*>(&stage.chunk));
            UNROLL for (int first = 0; first < N * BLOCK_COLUMNS; first += 4 * THREADS) {
                int token = (first + 4 * threadIdx.x) / BLOCK_COLUMNS, column = 4 * threadIdx.x % BLOCK_COLUMNS;
                if (chunk * N + token < sequence.rows) copy_16(&stage.values[token][column], values + size_t(chunk * N + token) * Record::FLOATS + column);
            }
            close_copies();
        };
        for (int chunk = 0; chunk < STAGES - 1; chunk++) fetch(chunk);
        for (int chunk = 0; chunk * N < sequence.rows; chunk++) {
            await_copies<STAGES - 2>();
            __syncthreads();  // this chunk has arrived, and every warp is done with the one before it
            fetch(chunk + STAGES - 1);
            int tokens = sequence.rows - chunk * N;
            float* out = operands.out + size_t(sequence.first_row + chunk * N) * Shape::VALUE_HEADS * DIM + first_column;
            advance(state, ring[unsigned(chunk) % STAGES], tokens).each([&](float sum, int column, int t) {
                if (t < tokens) out[t * Shape::VALUE_HEADS * DIM + column] = sum;
            });
        }
        state.each([&](float sum, int column, int key) { stored[column * DIM + key] = sum; });
    }
};
