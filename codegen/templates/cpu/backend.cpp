// The CPU back end. It maps the regions, repacks the weights, and runs the calls of a pass one after another.
#include "common/backend.h"

#include <sys/mman.h>

#include <chrono>
#include <stdexcept>
#include <string>

#include "cpu/sampler.h"
#include "cpu/tiles.h"

namespace {

// Zeroed memory that is committed only when it is touched, in huge pages where the system offers them.
class Mapping {
public:
    explicit Mapping(uint64_t bytes) : length(bytes + HUGE_PAGE) {
        start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start == MAP_FAILED)
            throw std::runtime_error("out of memory: could not map " + std::to_string(bytes >> 20) + " MiB");
#ifdef MADV_HUGEPAGE
        madvise(start, length, MADV_HUGEPAGE);
#endif
    }
    Mapping(const Mapping&) = delete;
    ~Mapping() { munmap(start, length); }

    uint8_t* data() const { return static_cast<uint8_t*>(start) + -uintptr_t(start) % HUGE_PAGE; }

private:
    static constexpr uint64_t HUGE_PAGE = 2 << 20;
    uint64_t length;
    void* start;
};

// A copy of a batch, whose tokens and sequences portable ops may rewrite.
struct MutableBatch : luce_batch {
    std::vector<luce_token> token_storage;
    std::vector<luce_sequence> sequence_storage;

    explicit MutableBatch(const luce_batch& batch)
        : luce_batch(batch),
          token_storage(tokens, tokens + token_count),
          sequence_storage(sequences, sequences + sequence_count) {
        tokens = token_storage.data();
        sequences = sequence_storage.data();
    }
};

class CpuBackend : public Backend {
public:
    explicit CpuBackend(const luce_options& options) : regions(options), pool(options.threads, SPIN_MICROSECONDS) {
        for (Region region = 0; region < FIRST_DEFERRED_REGION; region++) map(region);
    }

    void load_tensor(const TensorInfo& tensor, const uint8_t* data) override {
        load(tensor, data, static_cast<uint8_t*>(regions.resolve(tensor.address)));
    }

    void forward(const luce_batch& given, int32_t* sampled) override {
        luce_batch batch = given;
        run_body(LAYER_CUTS.front(), LAYER_CUTS.back(), begin(batch, batch.token_count));
        run_head(batch, sampled);
    }

    void forward_layers(const luce_batch& given, const LayerCut& from, const LayerCut& to, int32_t* sampled) override {
        luce_batch batch = given;
        regions.for_each_live_buffer(from, suspended.data(), memcpy);
        run_body(from, to, begin(batch, batch.token_count));
        suspended.resize(to.live_bytes());
        regions.for_each_live_buffer(to, suspended.data(),
                                     [](void* buffer, void* saved, size_t bytes) { memcpy(saved, buffer, bytes); });
        if (&to == &LAYER_CUTS.back()) run_head(batch, sampled);
    }

    void commit(const luce_batch& given) override {
        luce_batch paths = given;
        run(STAGES[COMMIT], begin(paths, paths.token_count));
    }

    void speculate(const luce_step& step) override {
        MutableBatch trees(*step.batch);
        if (step.draft_blocks) {
            MutableBatch blocks(*step.draft_blocks);
            run(STAGES[DRAFT], begin(blocks, blocks.token_count));
            run(STAGES[BUILD_TREE], begin(trees, trees.token_count, nullptr, step.trees));
        }
        if (!step.verify) return;
        int32_t sampled[MAX_OUTPUTS];
        forward(trees, sampled);
        run(STAGES[ACCEPT], begin(trees, trees.token_count, sampled, step.trees));
        commit(trees);
    }

    void run_stage(const Stage& stage, const luce_batch& given) override {
        MutableBatch batch(given);
        run(stage, begin(batch, batch.token_count));
    }

    void set_resident(Region region, bool resident) override {
        if (resident) map(region);
        else mappings[region].reset();
    }

    uint8_t* allocate_experts(uint64_t device_bytes, uint64_t host_bytes, uint64_t cache_bytes) override {
        expert_memory = std::make_unique<Mapping>(device_bytes + host_bytes + cache_bytes);
        return expert_memory->data() + device_bytes + host_bytes;
    }

    uint8_t* move_expert(const TensorInfo& tensor, const luce_expert_move& move) override {
        uint8_t* to = expert_memory->data() + move.to;
        if (move.data) load(tensor.one_expert(), static_cast<const uint8_t*>(move.data), to);
        else memmove(to, expert_memory->data() + move.from, tensor.expert_bytes);
        return to;
    }

    void set_pointers(const TensorInfo& tensor, uint8_t* const* matrices) override {
        std::copy_n(matrices, tensor.matrices, static_cast<uint8_t**>(regions.resolve(tensor.address)));
    }

    void fetch(const TensorInfo& tensor, SourceLayout layout, const std::vector<MatrixCopy>& copies) override {
        if (layout != SourceLayout::FILE_ROWS) throw std::invalid_argument("only a GPU streams a peer's experts");
        for (const MatrixCopy& copy : copies) load(tensor.one_expert(), copy.from, copy.to);
    }

    // The kernels work on the caller's link in place. A peer uses its own for nothing else.
    void run_as_peer(int layer, const luce_batch& given, uint8_t* link) override {
        luce_batch batch = given;
        regions.base[LINK] = link;
        experts.point_at_slots();
        run(STAGES[FIRST_OWN_STAGE + layer], begin(batch, batch.token_count));
    }

    void describe_memory(luce_peer& peer) const override {
        peer.memory = expert_memory->data();
        peer.tile = TILE;
        peer.signed_bytes = !UNSIGNED_WEIGHTS;
    }

    void copy(Region region, const luce_cache_location& to, const luce_cache_location& from) override {
        regions.copy(region, to, from, memcpy);
    }

    void clear_slot(int slot) override {
        regions.for_each_stripe(slot, [](void* start, size_t bytes) { memset(start, 0, bytes); });
    }

    void read(const Export& from, int rows, float* to) override {
        memcpy(to, floats_of(from), size_t(rows) * from.width * sizeof(float));
    }

    void write(const Export& to, int rows, const float* from) override {
        memcpy(regions.resolve(to.address), from, size_t(rows) * to.width * sizeof(float));
    }

    luce_link describe_link(const Export& from) const override {
        return {static_cast<const float*>(regions.resolve(from.address)), nullptr};
    }

    void receive(const Export& to, int rows, const luce_link& from) override { write(to, rows, from.rows); }

    void time_kernels(const luce_batch& given, float* milliseconds) override {
        luce_batch batch = given;
        run_body(LAYER_CUTS.front(), LAYER_CUTS.back(), begin(batch, batch.token_count), milliseconds);
        run(STAGES[HEAD], begin(batch, batch.output_count), milliseconds);
    }

private:
    using Clock = std::chrono::steady_clock;

    void load(const TensorInfo& tensor, const uint8_t* data, uint8_t* to) {
        if (tensor.form == Form::RAW) return void(memcpy(to, data, tensor.file_bytes));
        with_format(tensor.type, [&](auto format) {
            using F = decltype(format);
            if (tensor.form == Form::PACKED) repack<F>(tensor, data, to);
            else if (tensor.form == Form::PACKED_EXPERTS) repack<ExpertFormat<F>>(tensor, data, to);
            else dequantize_tensor<F>(data, tensor.file_bytes / F::BYTES * F::BLOCK, reinterpret_cast<float*>(to));
        });
    }

    template <class F>
    void repack(const TensorInfo& tensor, const uint8_t* data, uint8_t* to) {
        size_t file_tile_bytes = tensor.file_bytes / tensor.out_features * TILE;
        size_t packed_tile_bytes = tile_bytes<F>(tensor.in_features);
        pool.run(ceil_div(tensor.out_features, TILE), [&](int tile, int) {
            pack_tile<F>(data + tile * file_tile_bytes, std::min(TILE, tensor.out_features - tile * TILE),
                         tensor.in_features, to + tile * packed_tile_bytes);
        });
    }

    void map(Region region) {
        mappings[region] = std::make_unique<Mapping>(regions.bytes(region));
        regions.base[region] = mappings[region]->data();
    }

    const float* floats_of(const Export& value) const {
        return static_cast<const float*>(regions.resolve(value.address));
    }

    Pass begin(luce_batch& batch, int token_count, const int32_t* sampled = nullptr, luce_tree* trees = nullptr) {
        rope_table.kind = nullptr;
        return {batch, token_count, pool, workspace, rope_table, sampled, trees};
    }

    void run_head(luce_batch& batch, int32_t* sampled) {
        Pass head = begin(batch, batch.output_count);
        run(STAGES[HEAD], head);
        if (LOGITS_EXPORT >= 0) sample(head, floats_of(EXPORTS[LOGITS_EXPORT]), sampled);
    }

    void run_body(const LayerCut& from, const LayerCut& to, const Pass& pass, float* milliseconds = nullptr) {
        // A call has ended when it returns, so there is nothing to wait for.
        struct {
            CpuBackend& backend;
            const Pass& pass;
            float* milliseconds;

            void launch(int first, int end) {
                const Call* body = STAGES[BODY].calls.data();
                backend.run(body + first, body + end, pass, milliseconds);
            }
            void record() {}
            void wait() {}
        } segments = {*this, pass, milliseconds};
        if constexpr (OFFLOADS_EXPERTS) experts.run(from.call, to.call, pass.token_count, regions.base[LINK], segments);
        else segments.launch(from.call, to.call);
    }

    void run(const Stage& stage, const Pass& pass, float* milliseconds = nullptr) {
        run(stage.calls.data(), stage.calls.data() + stage.calls.size(), pass, milliseconds);
    }

    void run(const Call* next, const Call* end, const Pass& pass, float* milliseconds) {
        if (pass.token_count == 0) return;
        for (; next != end; next++) {
            const Call& call = *next;
            void* pointers[MAX_OPERANDS];
            for (int i = 0; i < MAX_OPERANDS; i++) pointers[i] = regions.resolve(call.operands[i]);
            Clock::time_point start = milliseconds ? Clock::now() : Clock::time_point();
            run_kernel(call.kernel, pass, pointers);
            if (milliseconds)
                milliseconds[call.kernel] += std::chrono::duration<float, std::milli>(Clock::now() - start).count();
        }
    }

    Regions regions;
    std::unique_ptr<Mapping> mappings[REGION_COUNT], expert_memory;
    std::vector<uint8_t> suspended;  // the live buffers of an unfinished pass
    Workspace workspace;
    RopeTable rope_table;
    Pool pool;
};

}  // namespace

std::unique_ptr<Backend> open_backend(const luce_options& options) { return std::make_unique<CpuBackend>(options); }
