// An op that computes each segment of each token independently, and quantizes it for the GEMM after it.
//
// Segment is one warp's work on one segment. It defines:
//
//   COUNT                                     the segments of a token
//   prefetch(pass, operands, token, segment)  what may come before wait()
//   compute(pass, operands)                   returns the lane's eight values
//
// The same Segment serves the op's own kernel, a GEMM's prologue and another op's epilogue (gpu/fused/).
// Work: in the op's own kernel, a warp takes one segment of one token.
#pragma once
#include "gpu/tiles/activations.h"
#include "gpu/tiles/split_k.h"

// Says whether a lane's column is not padding. Without padding no branch remains, so loads can be in flight together.
template <int WIDTH>
DEVICE bool is_within(int column) {
    return WIDTH % SEGMENT == 0 || column < WIDTH;
}

template <class Spec, class SegmentOfOp>
struct SegmentOp {
    using Segment = SegmentOfOp;
    using Task = WarpTask<Spec::WARPS, Segment::COUNT>;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 0;

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) { return Task::items(row_count<Spec>(bound)); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        Task task(item);
        bool has_work = task.token < row_count<Spec>(pass.counts());
        Segment segment;
        segment.prefetch(pass, operands, has_work ? task.token : 0, task.index);
        wait();
        if (has_work) operands.out.store(pass, task.token, task.index, segment.compute(pass, operands));
    }

    // As a prologue: calls emit(segment, values) for the first token's segments from `first` to `end`.
    template <int MAX_SEGMENTS, class Wait, class Emit>
    static DEVICE void produce(const Pass& pass, const Operands& operands, int first, int end, bool, Wait wait,
                               Emit emit) {
        auto task_of = [&](int task) { return Pack<int, 2>{{0, first + task}}; };
        in_rounds<ceil_div(MAX_SEGMENTS, Spec::WARPS)>(
            pass, operands, end - first, task_of, wait,
            [&](int task, const Float8& values) { emit(first + task, values); });
    }

    // As an epilogue: computes and stores one segment of consecutive tokens.
    template <int MAX_TOKENS_OF_PASS>
    static DEVICE void finish(const Pass& pass, const Operands& operands, int first_token, int tokens, int segment) {
        auto task_of = [&](int task) { return Pack<int, 2>{{first_token + task, segment}}; };
        in_rounds<ceil_div(MAX_TOKENS_OF_PASS, Spec::WARPS)>(
            pass, operands, tokens, task_of, [] {},
            [&](int task, const Float8& values) { operands.out.store(pass, first_token + task, segment, values); });
    }

private:
    // The warps take turns at the tasks, each of which is a token and a segment.
    // A warp repeats its last task in the rounds that it has to spare, so that no branch separates the rounds' loads.
    template <int ROUNDS, class TaskOf, class Wait, class Emit>
    static DEVICE void in_rounds(const Pass& pass, const Operands& operands, int tasks, TaskOf task_of, Wait wait,
                                 Emit emit) {
        Segment segments[ROUNDS];
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            Pack<int, 2> task = task_of(min(round * Spec::WARPS + warp_index(), tasks - 1));
            segments[round].prefetch(pass, operands, task[0], task[1]);
        }
        wait();
        if (warp_index() >= tasks) return;
        Float8 values[ROUNDS];
        UNROLL for (int round = 0; round < ROUNDS; round++) values[round] = segments[round].compute(pass, operands);
        UNROLL for (int round = 0; round < ROUNDS; round++)
            if (int task = round * Spec::WARPS + warp_index(); task < tasks) emit(task, values[round]);
    }
};
