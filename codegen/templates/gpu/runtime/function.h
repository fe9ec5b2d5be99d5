// The graph executor's view of an op: one GPU function for each range of row counts.
#pragma once
#include <vector>

#include "gpu/op.h"

struct Launch {
    Pass pass;
    Pointers operands;
    uint64_t* started;  // when a pass is being timed, where to note the moment at which the wait ended
};

struct Function {
    void (*entry)(Launch);
    int most_rows;
    bool on_outputs;  // only the rows that are outputs count
    int threads, shared_bytes;
    int (*items)(const Counts& bound);
};

// In order of most_rows.
const std::vector<Function>& functions_of(int kernel);

// Passes of up to so many rows replay a graph.
extern const int GRAPH_ROWS;

template <class Op>
DEVICE void run_alone(const Launch& launch) {
    admit_next_kernel();
    Op::run(launch.pass, launch.operands.as<typename Op::Operands>(), blockIdx.x, [&] {
        await_previous_kernel();
        if (launch.started && blockIdx.x + threadIdx.x == 0) *launch.started = nanoseconds();
    });
}

template <class Op>
Function describe(void (*entry)(Launch), int most_rows, bool on_outputs) {
    return {entry, most_rows, on_outputs, Op::THREADS, Op::SHARED_BYTES, [](const Counts& bound) { return Op::items(bound); }};
}
