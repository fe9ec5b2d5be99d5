// The GPU back end. It owns the device memory, and gives each pass to the first executor that accepts it.
#include <utility>

#include "common/backend.h"
#include "gpu/runtime/expert_fetcher.h"
#include "gpu/runtime/expert_memory.h"
#include "gpu/runtime/graph_executor.h"
#include "gpu/runtime/loader.h"
#include "gpu/runtime/suspended_pass.h"
#include "gpu/runtime/uploader.h"

namespace {

__global__ void record_timestamp(uint64_t* timestamp) { *timestamp = nanoseconds(); }

class GpuBackend final : public Backend {
public:
    explicit GpuBackend(const luce_options& options)
        : device_{options.device, stream_on(options.device), Regions(options)},
          uploader_(options, GRAPH_TOKENS, true),
          draft_uploader_(options, GRAPH_TOKENS, false),
          graphs_(device_),
          extra_executors_(extra_executors(device_)),
          timestamps_(device_memory((STAGES[BODY].calls.size() + STAGES[HEAD].calls.size() + 1) * sizeof(uint64_t))),
          copy_stream_(stream_on(options.device)) {
        for (Region region = 0; region < FIRST_DEFERRED_REGION; region++) allocate(region);
        finish(graphs_);
    }

    // A commit may still be running, and HIP does not promise that a running graph outlives its handle.
    ~GpuBackend() override { (void)GPU(StreamSynchronize)(stream()); }

    void load_tensor(const TensorInfo& tensor, const uint8_t* data) override {
        select_device();
        auto* to = static_cast<uint8_t*>(device_.regions.resolve(tensor.address));
        loader_.load(tensor, data, to, device_.stream, tensor.address.region == HOST_REGION && host_weights_);
    }

    void forward(const luce_batch& batch, int32_t* sampled) override {
        Pass pass = begin(batch);
        finish(enqueue(pass, nullptr));
        std::copy_n(pass.sampled, batch.output_count, sampled);
    }

    void start_forward(const luce_batch& batch) override {
        started_ = &enqueue(begin(batch), nullptr);
        check(GPU(EventRecord)(forwarded_.get(), stream()), "running a pass");
    }

    void wait() override {
        select_device();
        finish(*std::exchange(started_, &graphs_));
    }

    void forward_layers(const luce_batch& batch, const LayerCut& from, const LayerCut& to, int32_t* sampled) override {
        Pass pass = begin(batch);
        suspended_.restore(from, device_);
        const int end = &to == &LAYER_CUTS.back() ? call_count(pass.bound) : to.call;
        run_segments(pass, from.call, end, nullptr, &GraphExecutor::launch_calls);
        suspended_.save(to, device_);
        finish(graphs_);
        if (&to != &LAYER_CUTS.back()) return;
        suspended_ = {};
        std::copy_n(pass.sampled, batch.output_count, sampled);
    }

    void commit(const luce_batch& paths) override {
        graphs_.enqueue_commit(begin(paths));
        check(GPU(EventRecord)(committed_.get(), stream()), "running a pass");
    }

    void run_stage(const Stage& stage, const luce_batch& batch) override {
        graphs_.enqueue(stage, begin(batch));
        finish(graphs_);
    }

    void speculate(const luce_step& step) override {
        Pass pass = begin(*step.batch);
        std::copy_n(step.trees, step.batch->sequence_count, pass.trees);
        Pass draft;
        if (step.draft_blocks) draft = draft_uploader_.upload(*step.draft_blocks, device_.stream);
        if (step.verify) verify_and_commit(pass, step.draft_blocks ? &draft : nullptr);
        else {
            if (step.draft_blocks) graphs_.enqueue_draft(pass, draft);
            finish(graphs_);
        }
        std::copy_n(pass.trees, step.batch->sequence_count, step.trees);
    }

    void set_resident(Region region, bool resident) override {
        select_device();
        finish(graphs_);
        graphs_.invalidate();
        for (auto& executor : extra_executors_) executor->invalidate();
        if (resident) allocate(region);
        else if (region == HOST_REGION && host_weights_) host_weights_.reset();
        else memory_[region].reset();
    }

    uint8_t* allocate_experts(uint64_t device_bytes, uint64_t host_bytes, uint64_t cache_bytes) override {
        select_device();
        if constexpr (OFFLOADS_EXPERTS)
            if (cache_bytes && !fetcher_) fetcher_ = open_expert_fetcher(device_, experts.peer);
        expert_memory_ = std::make_unique<ExpertMemory>(device_bytes, host_bytes, cache_bytes);
        return expert_memory_->cache();
    }

    uint8_t* move_expert(const TensorInfo& tensor, const luce_expert_move& move) override {
        select_device();
        return expert_memory_->move(tensor, move, loader_, device_);
    }

    // The runtime has read pageable memory when the call returns, so the table may change at once.
    void set_pointers(const TensorInfo& tensor, uint8_t* const* matrices) override {
        select_device();
        check(GPU(MemcpyAsync)(device_.regions.resolve(tensor.address), matrices, tensor.matrices * sizeof *matrices,
                               GPU(MemcpyHostToDevice), stream()),
              "placing experts");
    }

    void fetch(const TensorInfo& tensor, SourceLayout layout, const std::vector<MatrixCopy>& copies) override {
        fetcher_->fetch(tensor, layout, copies);
    }

    // The caller's link is pinned by another runtime, perhaps another vendor's, so this build works on a copy.
    void run_as_peer(int layer, const luce_batch& batch, uint8_t* link) override {
        RoutingMessage& routing = ExpertOffload::routing_in(link);
        const size_t row_bytes = routing.width * sizeof(float);
        uint8_t* own = link_.get();
        memcpy(own + EXPERT_LINK.routing, &routing, sizeof routing + routing.pairs() * sizeof(int32_t));
        memcpy(own + EXPERT_LINK.inputs, link + EXPERT_LINK.inputs, routing.tokens * row_bytes);
        experts.point_at_slots();
        run_stage(STAGES[FIRST_OWN_STAGE + layer], batch);
        for (int pair = 0; pair < routing.pairs(); pair++) {
            const uint64_t row = EXPERT_LINK.outputs + pair * row_bytes;
            if (experts.has_slot(layer, routing.experts()[pair])) memcpy(link + row, own + row, row_bytes);
        }
    }

    void pin_peer_memory() override {
        select_device();
        if (fetcher_) fetcher_->pin_peer_memory();
    }

    void copy(Region region, const luce_cache_location& to, const luce_cache_location& from) override {
        select_device();
        check(GPU(EventSynchronize)(committed_.get()), "running a pass");
        auto kind = to.host ? GPU(MemcpyDeviceToHost) : from.host ? GPU(MemcpyHostToDevice) : GPU(MemcpyDeviceToDevice);
        device_.regions.copy(region, to, from, [&](void* target, const void* source, size_t bytes) {
            check(GPU(MemcpyAsync)(target, source, bytes, kind, copy_stream_.get()), "copying from the cache");
        });
        check(GPU(StreamSynchronize)(copy_stream_.get()), "copying from the cache");
    }

    void clear_slot(int slot) override {
        select_device();
        device_.regions.for_each_stripe(slot, [&](void* start, size_t bytes) {
            check(GPU(MemsetAsync)(start, 0, bytes, stream()), "clearing memory");
        });
        finish(graphs_);
    }

    void read(const Export& from, int rows, float* to) override {
        select_device();
        size_t row_bytes = from.width * sizeof(float);
        check(GPU(Memcpy2DAsync)(to, row_bytes, device_.regions.resolve(from.address), from.stride * sizeof(float),
                                 row_bytes, rows, GPU(MemcpyDeviceToHost), stream()),
              "reading results");
        finish(graphs_);
    }

    void write(const Export& to, int rows, const float* from) override {
        select_device();
        size_t row_bytes = to.width * sizeof(float);
        check(GPU(Memcpy2DAsync)(device_.regions.resolve(to.address), to.stride * sizeof(float), from, row_bytes,
                                 row_bytes, rows, GPU(MemcpyHostToDevice), stream()),
              "receiving inputs");
        finish(graphs_);
    }

    void pin_memory(uint8_t* memory, uint64_t bytes) override {
        select_device();
        registered_.push_back(register_memory(memory, bytes));
    }

    luce_link describe_link(const Export& from) const override {
        return {static_cast<const float*>(device_.regions.resolve(from.address)), forwarded_.get()};
    }

    // The stream waits, and no kernel does. Between two GPUs without peer access, the driver stages the copy.
    void receive(const Export& to, int rows, const luce_link& from) override {
        select_device();
        check(GPU(StreamWaitEvent)(stream(), static_cast<GPU(Event_t)>(from.written), 0), "receiving inputs");
        check(GPU(MemcpyAsync)(device_.regions.resolve(to.address), from.rows, size_t(rows) * to.width * sizeof(float),
                               GPU(MemcpyDefault), stream()),
              "receiving inputs");
    }

    // A call is timed from the end of its wait() to the end of the next call's, so overlapping kernels sum to the pass.
    void time_kernels(const luce_batch& batch, float* milliseconds) override {
        Pass pass = begin(batch);
        std::vector<const Call*> calls = calls_of_pass(pass.bound);
        std::vector<uint64_t> timestamps(calls.size() + 1);
        uint64_t* device_timestamps = reinterpret_cast<uint64_t*>(timestamps_.get());
        size_t bytes = timestamps.size() * sizeof(uint64_t);
        check(GPU(MemsetAsync)(device_timestamps, 0, bytes, stream()), "timing");
        Executor& executor = enqueue(pass, device_timestamps);
        check(launch(record_timestamp, 1, 1, 0, stream(), false, device_timestamps + calls.size()), "timing");
        check(GPU(MemcpyAsync)(timestamps.data(), device_timestamps, bytes, GPU(MemcpyDeviceToHost), stream()),
              "timing");
        finish(executor);
        for (size_t i = calls.size(); i-- > 0;) {
            if (timestamps[i] == 0) timestamps[i] = timestamps[i + 1];  // a call with no work
            milliseconds[calls[i]->kernel] += int64_t(timestamps[i + 1] - timestamps[i]) / 1e6f;
        }
    }

private:
    GPU(Stream_t) stream() const { return device_.stream.get(); }

    // The current device is per thread, and the caller may use several threads.
    void select_device() { check(GPU(SetDevice)(device_.index), "starting"); }

    void allocate(Region region) {
        size_t bytes = device_.regions.bytes(region);
        if (region == LINK) {
            // Kernels read and write it in place, which is sooner done than starting a copy engine.
            if (bytes) link_ = pinned_memory(bytes);
            device_.regions.base[region] = link_.get();
            return;
        }
        if (region == HOST_REGION && allocate_on_host(region, bytes)) return;
        memory_[region] = device_memory(bytes);
        device_.regions.base[region] = memory_[region].get();
        // A tensor that is never loaded counts as zeros.
        // Attention gives unwritten KV entries a weight of zero, and zero times NaN would still be NaN.
        if (bytes && region != SCRATCH)
            check(GPU(MemsetAsync)(memory_[region].get(), 0, bytes, stream()), "clearing memory");
        if (region == SCRATCH && COUNTERS.bytes)
            check(GPU(MemsetAsync)(device_.regions.resolve(COUNTERS.address), 0, COUNTERS.bytes, stream()),
                  "clearing memory");
    }

    // A system may limit pinned memory, as WSL2 does. The weights then go to the device after all.
    bool allocate_on_host(Region region, size_t bytes) {
        try {
            host_weights_ = pinned_memory(bytes);
        } catch (const std::runtime_error&) {
            return false;
        }
        device_.regions.base[region] = host_weights_.get();
        std::fill_n(host_weights_.get(), bytes, 0);
        return true;
    }

    Pass begin(const luce_batch& batch) {
        select_device();
        loader_.finish();
        return uploader_.upload(batch, device_.stream);
    }

    // Returns the executor that accepted the pass.
    Executor& enqueue(const Pass& pass, uint64_t* timestamps) {
        if (experts.needs_host()) {
            run_segments(pass, 0, call_count(pass.bound), timestamps, &GraphExecutor::enqueue_calls);
            return graphs_;
        }
        experts.point_at_slots();
        Executor& executor = executor_for(pass);
        executor.enqueue(pass, timestamps);
        return executor;
    }

    // Runs a range of a forward pass, with the host's part of expert offload between its segments.
    void run_segments(const Pass& pass, int first, int end, uint64_t* timestamps,
                      decltype(&GraphExecutor::launch_calls) start) {
        struct {
            GpuBackend& backend;
            const Pass& pass;
            uint64_t* timestamps;
            decltype(&GraphExecutor::launch_calls) start;

            // A peer on another GPU has made that one the thread's current device.
            void launch(int first, int end) {
                backend.select_device();
                (backend.graphs_.*start)(pass, first, end, timestamps);
            }
            void record() { check(GPU(EventRecord)(backend.routed_.get(), backend.stream()), "running a pass"); }
            void wait() { check(GPU(EventSynchronize)(backend.routed_.get()), "running a pass"); }
        } segments = {*this, pass, timestamps, start};
        if constexpr (OFFLOADS_EXPERTS) experts.run(first, end, pass.bound.tokens, link_.get(), segments);
        else segments.launch(first, end);
    }

    // Returns once the accepted paths are known, so the commit overlaps the host's preparation of the next step.
    void verify_and_commit(const Pass& pass, const Pass* draft) {
        Executor& executor = verifier_for(pass, draft);
        if (experts.needs_host()) {
            if (draft) graphs_.enqueue_draft(pass, *draft);
            enqueue(pass, nullptr);
            graphs_.enqueue(STAGES[ACCEPT], pass);
        } else {
            experts.point_at_slots();
            executor.enqueue_verification(pass, draft);
        }
        check(GPU(EventRecord)(accepted_.get(), stream()), "running a pass");
        executor.enqueue_commit(pass);
        check(GPU(EventRecord)(committed_.get(), stream()), "running a pass");
        check(GPU(EventSynchronize)(accepted_.get()), "running a pass");
        executor.check_errors();
    }

    Executor& executor_for(const Pass& pass) {
        for (auto& executor : extra_executors_)
            if (executor->accepts(pass.bound)) return *executor;
        return graphs_;
    }

    Executor& verifier_for(const Pass& pass, const Pass* draft) {
        if (experts.needs_host()) return graphs_;
        for (auto& executor : extra_executors_)
            if (executor->verifies(pass.bound) && (!draft || executor->verifies(draft->bound)))
                return *executor;
        return graphs_;
    }

    void finish(Executor& executor) {
        check(GPU(StreamSynchronize)(stream()), "running a pass");
        executor.check_errors();
    }

    Device device_;
    DeviceMemory memory_[REGION_COUNT];
    PinnedMemory host_weights_, link_;
    std::vector<RegisteredMemory> registered_;
    Uploader uploader_, draft_uploader_;
    Loader loader_;
    SuspendedPass suspended_;
    std::unique_ptr<ExpertMemory> expert_memory_;
    std::unique_ptr<ExpertFetcher> fetcher_;
    GraphExecutor graphs_;
    std::vector<std::unique_ptr<Executor>> extra_executors_;
    Executor* started_ = &graphs_;
    DeviceMemory timestamps_;
    // A separate stream, so that a copy never stalls a pass. Only a commit outlasts its call, and a copy waits for it.
    Stream copy_stream_;
    Event routed_ = new_event(), forwarded_ = new_event(), accepted_ = new_event(), committed_ = new_event();
};

}  // namespace

std::unique_ptr<Backend> open_backend(const luce_options& options) { return std::make_unique<GpuBackend>(options); }
