// The CPU back end: maps the regions, packs the weights, and runs a pass's calls one after another.
#include "common/backend.h"

#include <sys/mman.h>

#include <chrono>
#include <stdexcept>
#include <string>

#include "cpu/sampler.h"
#include "cpu/tiles.h"

namespace {

// Zeroed memory that costs nothing until it is touched, in huge pages where the system offers them.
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

class CpuBackend : public Backend {
public:
    explicit CpuBackend(const luce_options& options) : regions(options), pool(options.threads) {
        for (Region region : {WEIGHTS, SCRATCH, KV, STATE}) {
            mappings[region] = std::make_unique<Mapping>(regions.bytes(region));
            regions.base[region] = mappings[region]->data();
        }
    }

    void load_tensor(const TensorSlot& tensor, const uint8_t* data) override {
        uint8_t* to = regions.base[WEIGHTS] + tensor.offset;
        with_format(tensor.type, [&](auto format) {
            using F = decltype(format);
            if (tensor.packed) {
                size_t bytes = tile_bytes<F>(tensor.inputs);
                pool.run(ceil_div(tensor.outputs, TILE), [&](int tile, int) {
                    pack_tile<F>(data + tile * bytes, std::min(TILE, tensor.outputs - tile * TILE), tensor.inputs,
                                 to + tile * bytes);
                });
            } else if constexpr (F::FLOAT) {
                for (size_t i = 0; i < tensor.file_bytes / F::BYTES; i++)
                    reinterpret_cast<float*>(to)[i] = F::value(data + i * F::BYTES);
            }
        });
    }

    void forward(const luce_batch& batch, int32_t* tokens) override {
        run(BODY, begin(batch, batch.row_count));
        Pass head = begin(batch, batch.output_count);
        run(HEAD, head);
        sample(head, logits(), tokens);
    }

    void commit(const luce_batch& paths) override { run(COMMIT, begin(paths, paths.row_count)); }

    void read_logits(int outputs, float* to) override { memcpy(to, logits(), size_t(outputs) * VOCAB * sizeof(float)); }

    void time_kernels(const luce_batch& batch, float* milliseconds) override {
        run(BODY, begin(batch, batch.row_count), milliseconds);
        run(HEAD, begin(batch, batch.output_count), milliseconds);
    }

private:
    using Clock = std::chrono::steady_clock;

    const float* logits() const { return static_cast<const float*>(regions.resolve(LOGITS)); }

    Pass begin(const luce_batch& batch, int rows) {
        rotations.dims = 0;
        return {batch, rows, pool, workspace, rotations};
    }

    void run(const std::vector<Call>& calls, const Pass& pass, float* milliseconds = nullptr) {
        if (pass.rows == 0) return;
        for (const Call& call : calls) {
            Operand operands[MAX_OPERANDS];
            for (int i = 0; i < MAX_OPERANDS; i++) operands[i].at = regions.resolve(call.operands[i]);
            Clock::time_point start = milliseconds ? Clock::now() : Clock::time_point();
            run_kernel(call.kernel, pass, operands);
            if (milliseconds)
                milliseconds[call.kernel] += std::chrono::duration<float, std::milli>(Clock::now() - start).count();
        }
    }

    Regions regions;
    std::unique_ptr<Mapping> mappings[NOWHERE];
    Workspace workspace;
    Rotations rotations;
    Pool pool;
};

}  // namespace

std::unique_ptr<Backend> open_backend(const luce_options& options) { return std::make_unique<CpuBackend>(options); }
