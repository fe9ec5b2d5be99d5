// Runs each call as a kernel of its own. Small passes replay a graph, in which a kernel starts before the one ahead of
// it has ended where the hardware allows. Large passes outlast their launches anyway.
#pragma once
#include <array>
#include <map>

#include "gpu/runtime/executor.h"
#include "gpu/runtime/function.h"

class GraphExecutor final : public Executor {
public:
    static constexpr int GRAPH_ROWS = 64;

    explicit GraphExecutor(const Device& device) : device_(device) {
        for (int kernel = 0; kernel < KERNEL_COUNT; kernel++)
            for (const Function& function : functions_of(kernel))
                check(reserve_shared_memory(reinterpret_cast<const void*>(function.entry), function.shared_bytes), "loading the kernels");
    }

    bool takes(const Counts&) const override { return true; }

    void enqueue(const Pass& pass, uint64_t* moments) override {
        run(moments ? TIMING : FORWARD, pass, [&] {
            for (SizedCall call : calls_of_pass(pass.bound)) launch_call(call, pass, moments ? moments++ : nullptr);
        });
    }

    void enqueue_commit(const Pass& paths) {
        run(COMMITTING, paths, [&] {
            for (const Call& call : COMMIT) launch_call({&call, paths.bound.rows}, paths, nullptr);
        });
    }

private:
    enum Purpose { FORWARD, TIMING, COMMITTING };
    // Each graph holds a few megabytes of device memory.
    static constexpr size_t MOST_GRAPHS = 48;

    template <class Launches>
    void run(Purpose purpose, const Pass& pass, Launches launches) {
        if (pass.bound.rows > GRAPH_ROWS) return launches();
        std::array<int, 4> key = {purpose, pass.bound.rows, pass.bound.outputs, pass.bound.sequences};
        if (!graphs_.count(key)) {
            if (graphs_.size() == MOST_GRAPHS) graphs_.clear();
            graphs_.emplace(key, capture(device_.stream, launches));
        }
        check(GPU(GraphLaunch)(graphs_[key].get(), device_.stream.get()), "launching a pass");
    }

    void launch_call(SizedCall sized, const Pass& pass, uint64_t* started) {
        const Function* function = functions_of(sized.call->kernel).data();
        while (function->most_rows < sized.rows) function++;
        int blocks = function->items(pass.bound);
        if (blocks == 0) return;
        // Early blocks crowd onto whichever multiprocessors are free first, which costs long kernels more than it saves.
        bool overlap = pass.bound.rows <= GRAPH_ROWS;
        Launch arguments = {pass, device_.operands_of(*sized.call), started};
        check(launch(function->entry, blocks, function->threads, function->shared_bytes, device_.stream.get(), overlap, arguments), "launching a kernel");
    }

    const Device& device_;
    std::map<std::array<int, 4>, Graph> graphs_;
};
