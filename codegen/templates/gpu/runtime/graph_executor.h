// Runs each call as a separate kernel. Small passes replay a CUDA graph, with programmatic dependent launch where the
// hardware has it. Large passes are launched directly, because their kernels are long enough to hide the launches.
#pragma once
#include <map>
#include <tuple>

#include "common/backend.h"
#include "gpu/runtime/executor.h"
#include "gpu/runtime/function.h"

class GraphExecutor final : public Executor {
public:
    explicit GraphExecutor(const Device& device) : device_(device) {
        for (int kernel = 0; kernel < KERNEL_COUNT; kernel++)
            for (const Function& function : functions_of(kernel))
                check(reserve_shared_memory(reinterpret_cast<const void*>(function.entry), function.shared_bytes),
                      "loading the kernels");
    }

    bool accepts(const Counts&) const override { return true; }

    void enqueue(const Pass& pass, uint64_t* timestamps) override {
        enqueue_calls(pass, 0, call_count(pass.bound), timestamps);
    }

    bool verifies(const Counts&) const override { return true; }

    void enqueue_verification(const Pass& pass, const Pass* draft) override {
        if (draft) enqueue_draft(pass, *draft);
        enqueue(pass, nullptr);
        enqueue(STAGES[ACCEPT], pass);
    }

    void enqueue_draft(const Pass& pass, const Pass& draft) {
        enqueue(STAGES[DRAFT], draft);
        enqueue(STAGES[BUILD_TREE], pass);
    }

    // Each layer commits its own cache, so the adjacent calls of a batched kernel are one launch.
    void enqueue_commit(const Pass& pass) override {
        const std::vector<Call>& calls = STAGES[COMMIT].calls;
        if (calls.empty()) return;
        if (!commit_operands_) {
            std::vector<OperandPointers> operands;
            for (const Call& call : calls) operands.push_back(device_.operands_of(call));
            commit_operands_ = to_device(operands, device_.stream, "preparing a commit");
        }
        run({&STAGES[COMMIT]}, pass, [&] {
            for (size_t first = 0, end; first < calls.size(); first = end) {
                const bool is_batched = functions_of(calls[first].kernel)[0].is_batched;
                end = first + 1;
                while (is_batched && end < calls.size() && calls[end].kernel == calls[first].kernel) end++;
                const auto* batch = reinterpret_cast<const OperandPointers*>(commit_operands_.get()) + first;
                launch_call(calls[first], pass, nullptr, batch, end - first);
            }
        });
    }

    // Runs a range of calls_of_pass(). Each range is a graph of its own, so it must be one of a fixed few.
    void enqueue_calls(const Pass& pass, int first, int end, uint64_t* timestamps) {
        run({&STAGES[BODY], first, end, timestamps != nullptr}, pass,
            [&] { launch_calls(pass, first, end, timestamps); });
    }

    // Launches any such range, kernel by kernel.
    void launch_calls(const Pass& pass, int first, int end, uint64_t* timestamps) {
        const std::vector<const Call*> calls = calls_of_pass(pass.bound);
        for (int index = first; index < end; index++)
            launch_call(*calls[index], pass, timestamps ? timestamps + index : nullptr);
    }

    // Runs another stage. It starts only when all earlier work has ended, so it sees any changes made to the batch.
    void enqueue(const Stage& stage, const Pass& pass) {
        if (stage.calls.empty()) return;
        run({&stage}, pass, [&] {
            for (const Call& call : stage.calls) launch_call(call, pass, nullptr);
        });
    }

    void invalidate() override {
        drop_graphs();
        commit_operands_.reset();
    }

private:
    // Each captured call takes a few kilobytes of device memory.
    static constexpr size_t MAX_CAPTURED_CALLS = 32768;
    // The calls of a graph: a whole stage, or a range of a forward pass.
    struct Calls {
        const Stage* stage;
        int first = 0, end = 0;
        bool timed = false;
    };

    // A graph is keyed by its calls and the three counts of the bound.
    using Key = std::tuple<const Stage*, int, int, bool, int, int, int>;

    void drop_graphs() {
        graphs_.clear();
        captured_calls_ = 0;
    }

    template <class Launches>
    void run(Calls calls, const Pass& pass, Launches launches) {
        if (pass.bound.tokens > GRAPH_TOKENS) return launches();
        const Counts& bound = pass.bound;
        Key key = {calls.stage, calls.first, calls.end, calls.timed, bound.tokens, bound.outputs, bound.sequences};
        if (!graphs_.count(key)) {
            if (captured_calls_ > MAX_CAPTURED_CALLS) {
                check(GPU(StreamSynchronize)(device_.stream.get()), "running a pass");
                drop_graphs();
            }
            graphs_.emplace(key, capture(device_.stream, launches));
        }
        check(GPU(GraphLaunch)(graphs_[key].get(), device_.stream.get()), "launching a pass");
    }

    void launch_call(const Call& call, const Pass& pass, uint64_t* timestamp, const OperandPointers* batch = nullptr,
                     int batch_size = 1) {
        if (!call.serves(pass.bound.tokens)) return;
        const Function* function = functions_of(call.kernel).data();
        while (function->max_tokens < (function->outputs_only ? pass.bound.outputs : pass.bound.tokens)) function++;
        int blocks = batch_size * function->items(pass.bound);
        if (blocks == 0) return;
        // Blocks launched early crowd onto the SMs that are free first, which costs a long kernel more than it saves.
        bool overlap = pass.bound.tokens <= GRAPH_TOKENS;
        captured_calls_ += overlap;
        Launch arguments = {pass, timestamp, batch, device_.operands_of(call)};
        check(launch(function->entry, blocks, function->threads, function->shared_bytes, device_.stream.get(), overlap,
                     arguments),
              "launching a kernel");
    }

    const Device& device_;
    std::map<Key, Graph> graphs_;
    size_t captured_calls_ = 0;
    DeviceMemory commit_operands_;
};
