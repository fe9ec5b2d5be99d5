// The GPU back end: owns the device's memory, and runs the program's calls as kernels, through graphs where that pays.
#include <array>
#include <map>

#include "common/backend.h"
#include "gpu/runtime/function.h"
#include "gpu/runtime/loader.h"
#include "gpu/runtime/uploader.h"

namespace {

__global__ void note_end(uint64_t* moment) {
    await_previous_kernel();
    if (threadIdx.x == 0) *moment = nanoseconds();
}

class GpuBackend final : public Backend {
public:
    explicit GpuBackend(const luce_options& options)
        : device_(options.device), stream_(stream_on(device_)), regions_(options), uploader_(options) {
        for (Region region : {WEIGHTS, SCRATCH, KV, STATE}) {
            memory_[region] = device_memory(regions_.bytes(region));
            regions_.base[region] = memory_[region].get();
        }
        // A tensor that is never loaded counts as zeros. Attention weighs unwritten values by zero, which a NaN survives.
        for (Region region : {WEIGHTS, KV})
            if (memory_[region]) check(GPU(MemsetAsync)(regions_.base[region], 0, regions_.bytes(region), stream_.get()), "clearing memory");
        for (int kernel = 0; kernel < KERNEL_COUNT; kernel++)
            for (const Function& function : functions_of(kernel))
                check(reserve_shared_memory(reinterpret_cast<const void*>(function.entry), function.shared_bytes), "loading the kernels");
    }

    void load_tensor(const TensorSlot& tensor, const uint8_t* data) override {
        select_device();
        loader_.load(tensor, data, regions_.base[WEIGHTS], stream_);
    }

    void forward(const luce_batch& batch, int32_t* tokens) override {
        Pass pass = begin(batch);
        run(FORWARD, pass, [&] { enqueue_pass(pass); });
        std::copy_n(pass.tokens, batch.output_count, tokens);
    }

    void commit(const luce_batch& paths) override {
        Pass pass = begin(paths);
        run(COMMITTING, pass, [&] {
            for (const Call& call : COMMIT) enqueue(call, pass, pass.bound.rows);
        });
    }

    void read_logits(int outputs, float* logits) override {
        select_device();
        if (outputs == 0) return;
        check(GPU(Memcpy2DAsync)(logits, VOCAB * sizeof(float), regions_.resolve(LOGITS), LOGITS_STRIDE * sizeof(float),
                                 VOCAB * sizeof(float), outputs, GPU(MemcpyDeviceToHost), stream_.get()), "reading logits");
        finish();
    }

    // A call lasts from the end of its wait to the end of the next call's, so overlapping kernels add up to the pass.
    float time_kernel(const luce_batch& batch, int kernel) override {
        Pass pass = begin(batch);
        std::vector<Call> calls = BODY;
        if (pass.bound.outputs > 0) calls.insert(calls.end(), HEAD.begin(), HEAD.end());
        std::vector<uint64_t> moments(calls.size() + 1);
        DeviceMemory memory = device_memory(moments.size() * sizeof(uint64_t));
        uint64_t* noted = reinterpret_cast<uint64_t*>(memory.get());
        Graph graph = capture(stream_, [&] {
            enqueue_pass(pass, noted);
            check(launch(note_end, 1, 32, 0, stream_.get(), true, noted + calls.size()), "timing");
        });
        replay(graph);  // the first launch of a graph also uploads it
        replay(graph);
        check(GPU(MemcpyAsync)(moments.data(), noted, moments.size() * sizeof(uint64_t), GPU(MemcpyDeviceToHost), stream_.get()), "timing");
        finish();
        int64_t nanoseconds = 0;
        for (size_t i = 0; i < calls.size(); i++)
            if (calls[i].kernel == kernel) nanoseconds += moments[i + 1] - moments[i];
        return nanoseconds / 1e6f;
    }

private:
    enum Purpose { FORWARD, COMMITTING };
    // Each graph holds a few megabytes of device memory.
    static constexpr size_t MOST_GRAPHS = 48;

    // The current device belongs to the thread, and the caller may use several.
    void select_device() { check(GPU(SetDevice)(device_), "starting"); }
    void replay(const Graph& graph) { check(GPU(GraphLaunch)(graph.get(), stream_.get()), "launching a pass"); }
    void finish() { check(GPU(StreamSynchronize)(stream_.get()), "running a pass"); }

    Pass begin(const luce_batch& batch) {
        select_device();
        loader_.finish();
        return uploader_.upload(batch, stream_);
    }

    template <class Enqueue>
    void run(Purpose purpose, const Pass& pass, Enqueue enqueue) {
        if (pass.bound.rows > Uploader::GRAPH_ROWS) {
            enqueue();
        } else {
            std::array<int, 4> key = {purpose, pass.bound.rows, pass.bound.outputs, pass.bound.sequences};
            if (!graphs_.count(key)) {
                if (graphs_.size() == MOST_GRAPHS) graphs_.clear();
                graphs_.emplace(key, capture(stream_, enqueue));
            }
            replay(graphs_[key]);
        }
        finish();
    }

    void enqueue_pass(const Pass& pass, uint64_t* moments = nullptr) {
        for (const Call& call : BODY) enqueue(call, pass, pass.bound.rows, moments ? moments++ : nullptr);
        if (pass.bound.outputs == 0) return;
        for (const Call& call : HEAD) enqueue(call, pass, pass.bound.outputs, moments ? moments++ : nullptr);
    }

    void enqueue(const Call& call, const Pass& pass, int rows, uint64_t* started = nullptr) {
        const Function* function = functions_of(call.kernel).data();
        while (function->most_rows < rows) function++;
        Launch arguments = {pass, {}, started};
        for (int i = 0; i < MAX_OPERANDS; i++) arguments.operands.at[i] = regions_.resolve(call.operands[i]);
        check(launch(function->entry, function->items(pass.bound), function->threads, function->shared_bytes, stream_.get(), true, arguments),
              "launching a kernel");
    }

    int device_;
    Stream stream_;
    Regions regions_;
    DeviceMemory memory_[NOWHERE];
    Uploader uploader_;
    Loader loader_;
    std::map<std::array<int, 4>, Graph> graphs_;
};

}  // namespace

std::unique_ptr<Backend> open_backend(const luce_options& options) { return std::make_unique<GpuBackend>(options); }
