// One compiled Megakernel, for passes of up to max_tokens tokens.
#pragma once
#include <vector>

#include "common/program.h"
#include "megakernel/interpreter.h"

// A call of a speculative step, with the positions in Variant::calls of those that it depends on (dependencies.py).
struct StepCall {
    StageIndex stage;
    int index;  // within its stage
    bool writes_batch;
    int batch_writer;
    std::vector<int> waits;
};

// The generated source has a flat table, which compiles much faster than thousands of vectors.
inline std::vector<StepCall> read_calls(const int* row, const int* end) {
    std::vector<StepCall> calls;
    for (; row < end; row++) {
        calls.push_back({StageIndex(row[0]), row[1], row[2] != 0, row[3], {}});
        for (row += 4; *row >= 0; row++) calls.back().waits.push_back(*row);
    }
    return calls;
}

struct Variant {
    void (*entry)(Program);
    int max_tokens, threads, shared_bytes;
    // The number of work items that a kernel of the manifest has in this variant, and whether it is a GEMM.
    int (*items)(int kernel, const Counts& bound);
    bool (*is_gemm)(int kernel);
    // In the order of a step: DRAFT, BUILD_TREE, BODY, HEAD, ACCEPT and COMMIT.
    std::vector<StepCall> calls;
};
