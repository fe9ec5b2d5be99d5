// The graph executor's view of an op: one __global__ function for each range of token counts.
#pragma once
#include <vector>

#include "gpu/op.h"

struct Launch {
    Pass pass;
    uint64_t* timestamp;  // receives the time at which wait() returned; null unless the pass is being timed
    // A batched function runs several calls in one grid. Their operands are here, and `operands` is unused.
    const OperandPointers* batch;
    OperandPointers operands;
};

struct Function {
    void (*entry)(Launch);
    int max_tokens;
    bool outputs_only;  // max_tokens limits the batch's outputs, not its tokens
    bool is_batched;
    int threads, shared_bytes;
    int (*items)(const Counts& bound);
};

// Returns the kernel's functions, in ascending order of max_tokens.
const std::vector<Function>& functions_of(int kernel);

// A pass of up to this many tokens replays a CUDA graph.
extern const int GRAPH_TOKENS;

template <class Op, bool IS_BATCHED>
DEVICE void run_as_kernel(const Launch& launch) {
    launch_dependents();
    using Operands = typename Op::Operands;
    const int items = Op::items(launch.pass.bound);
    const Operands operands =
        IS_BATCHED ? launch.batch[blockIdx.x / items].as<Operands>() : launch.operands.as<Operands>();
    Op::run(launch.pass, operands, IS_BATCHED ? blockIdx.x % items : blockIdx.x, [&] {
        wait_for_previous_kernel();
        if (launch.timestamp && blockIdx.x + threadIdx.x == 0) *launch.timestamp = nanoseconds();
    });
}

template <class Op>
Function describe(void (*entry)(Launch), int max_tokens, bool outputs_only, bool is_batched) {
    auto items = [](const Counts& bound) { return Op::items(bound); };
    return {entry, max_tokens, outputs_only, is_batched, Op::THREADS, Op::SHARED_BYTES, items};
}
