// An op whose epilogue runs the op after it (segment_op.h): SwiGLU after a GEMM, or DeltaNet's gate.
//
// A segment's inputs come from several blocks. Each block adds the columns that it has written to the segment's
// counter, and the last to arrive computes the segment, as in CUDA's threadFenceReduction. No block waits for another.
// Split-K partials are still summed in order, so the result does not depend on which block that is.
//
// Layout: `counters` is [group of tokens][segment]. The last block to arrive resets a counter to zero.
// Work: that of the producer, whose output_tile() says what a block has written. A thread signals each COLUMN_STEP.
#pragma once
#include "gpu/op.h"

template <class Spec>
struct Epilogue {
    using Producer = typename Spec::First;
    using Consumer = typename Spec::Second;
    using Segment = typename Consumer::Segment;
    using Operands = typename Spec::Operands;
    static constexpr int THREADS = Producer::THREADS, SHARED_BYTES = Producer::SHARED_BYTES;

    static LUCE_INLINE int items(const Counts& bound) { return Producer::items(bound); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        Producer::run(pass, operands.first, item, wait);
        const OutputTile tile = Producer::output_tile(pass, item);
        if (tile.tokens == 0) return;
        const int steps = ceil_div(tile.columns, Producer::COLUMN_STEP);
        // For each step, the segment that it completed, or -1.
        int* completed = reinterpret_cast<int*>(shared_memory());
        __syncthreads();  // the block's results are written, and its shared memory is free
        for (int step = threadIdx.x; step < steps; step += THREADS) {
            const int segment = Segment::reader_of(tile.first_column + step * Producer::COLUMN_STEP);
            uint32_t* counter = operands.counters + tile.group * Segment::COUNT + segment;
            const int arrived = fetch_add_acquire_release(counter, Producer::COLUMN_STEP) + Producer::COLUMN_STEP;
            const bool is_last = arrived == tile.splits * Segment::columns_read(segment);
            if (is_last) *counter = 0;
            completed[step] = is_last ? segment : -1;
        }
        __syncthreads();
        _Pragma("unroll 1") for (int step = 0; step < steps; step++)
            if (const int segment = completed[step]; segment >= 0)
                Consumer::template finish<Spec::MAX_TOKENS>(pass, operands.second, tile.first_token, tile.tokens,
                                                            segment);
    }
};
