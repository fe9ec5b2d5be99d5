// An executor runs the calls of a pass. The graph executor accepts any pass, and optimizations may add others.
#pragma once
#include <vector>

#include "common/program.h"
#include "gpu/op.h"
#include "gpu/runtime/handles.h"

struct Device {
    int index;
    Stream stream;
    Regions regions;

    OperandPointers operands_of(const Call& call) const {
        OperandPointers operands;
        for (int i = 0; i < MAX_OPERANDS; i++) operands.pointers[i] = regions.resolve(call.operands[i]);
        return operands;
    }
};

inline std::vector<const Call*> calls_of_pass(const Counts& bound) {
    std::vector<const Call*> calls;
    for (const Call& call : STAGES[BODY].calls) calls.push_back(&call);
    if (bound.outputs > 0)
        for (const Call& call : STAGES[HEAD].calls) calls.push_back(&call);
    return calls;
}

inline int call_count(const Counts& bound) {
    return int(STAGES[BODY].calls.size() + (bound.outputs > 0 ? STAGES[HEAD].calls.size() : 0));
}

struct Executor {
    virtual ~Executor() = default;
    virtual bool accepts(const Counts& bound) const = 0;
    // If `timestamps` is not null, each of calls_of_pass() that runs records there when its wait() returned.
    virtual void enqueue(const Pass& pass, uint64_t* timestamps) = 0;
    // Whether it also runs the other stages of a speculative step, with the two functions after this.
    virtual bool verifies(const Counts& bound) const = 0;
    // Runs DRAFT on `draft` and BUILD_TREE, unless `draft` is null, and then the forward pass and ACCEPT.
    virtual void enqueue_verification(const Pass& pass, const Pass* draft) = 0;
    virtual void enqueue_commit(const Pass& pass) = 0;
    // Throws if the pass failed in a way that the GPU runtime cannot see. The pass must have ended.
    virtual void check_errors() {}
    // Drops everything that holds device addresses, because a region has been reallocated.
    virtual void invalidate() = 0;
};

std::vector<std::unique_ptr<Executor>> extra_executors(const Device& device);
