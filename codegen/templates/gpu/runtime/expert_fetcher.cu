// Fetches experts from the file or from a CPU peer's memory: a DMA to a staging buffer, and a kernel that repacks them.
//
// Batches of matrices take turns on several streams, so one batch is repacked while the next crosses the bus.
// Pageable memory first goes through a pinned bounce buffer. A pool of threads fills that, since one thread copies at a
// fraction of the bus's speed, and since several page faults at once keep an SSD busy.
#include "gpu/runtime/expert_fetcher.h"

#include "cpu/pool.h"
#include "gpu/tiles/cpu_blocks.h"
#include "gpu/tiles/repack.h"

namespace {

constexpr int MAX_BATCH = 16;

// A batch of one tensor's matrices, which lie `stride` bytes apart in `staged`.
struct FetchJob {
    const uint8_t* staged;
    size_t stride;
    int k, tiles, k_tiles;
    int peer_tile;
    bool peer_signed_bytes;
    uint8_t* to[MAX_BATCH];
};

// One warp makes one tile, as in repack.h. An expert's outputs are whole tiles, so only K has padding.
template <class Format, SourceLayout LAYOUT>
__global__ void __launch_bounds__(32) repack_experts(FetchJob job) {
    using Packed = WeightTile<Format>;
    const int k_tile = blockIdx.x % job.k_tiles, tile = blockIdx.x / job.k_tiles % job.tiles;
    const int matrix = blockIdx.x / job.k_tiles / job.tiles, row_blocks = job.k / Format::BLOCK;
    const uint8_t* source = job.staged + matrix * job.stride;
    uint8_t* out = job.to[matrix] + size_t(k_tile * job.tiles + tile) * Packed::BYTES;
    auto block_of = [&](int column) { return unsigned(k_tile * Packed::K + column) / Format::BLOCK; };
    if constexpr (LAYOUT == SourceLayout::FILE_ROWS) {
        write_tile<Format>(out, [&](int row, int column) {
            const unsigned block = block_of(column);
            return block < row_blocks ? source + ((tile * 16 + row) * row_blocks + block) * Format::BYTES : nullptr;
        });
    } else {
        const int block_bytes = cpu_layout::block_bytes<cpu_layout::ExpertFormat<Format>>() * job.peer_tile;
        write_tile<InCpuLayout<Format>>(out, [&](int row, int column) {
            const unsigned block = block_of(column), output = tile * 16 + row;
            const uint8_t* start = source + (output / job.peer_tile * row_blocks + block) * block_bytes;
            return CpuBlock{block < row_blocks ? start : nullptr, job.peer_tile, int(output % job.peer_tile),
                            job.peer_signed_bytes};
        });
    }
}

class StreamedFetcher final : public ExpertFetcher {
public:
    // Beside a CPU peer the copying threads never spin, since the peer's threads have the cores.
    StreamedFetcher(const Device& device, const luce_peer& peer)
        : device_(device),
          peer_(peer),
          pool_(std::clamp<int>(std::thread::hardware_concurrency() / 2, 1, MAX_THREADS),
                EXPERT_LINK.has_peer ? 0 : SPIN_MICROSECONDS) {
        size_t largest = 0;
        for (const TensorInfo& tensor : TENSORS)
            for (SourceLayout layout : {SourceLayout::FILE_ROWS, SourceLayout::PEER_TILES})
                if (tensor.expert_bytes) largest = std::max(largest, stride_of(source_bytes(tensor, layout)));
        staging_bytes_ = std::max(largest, std::min(STAGING_BYTES, MAX_BATCH * largest));
        for (Lane& lane : lanes_)
            lane = {stream_on(device.index), new_event(), device_memory(staging_bytes_), pinned_memory(staging_bytes_)};
    }

    ~StreamedFetcher() override {
        for (Lane& lane : lanes_) (void)GPU(StreamSynchronize)(lane.stream.get());
    }

    void pin_peer_memory() override {
        if (!pinned_peer_) pinned_peer_ = register_memory(const_cast<uint8_t*>(peer_.memory), peer_.memory_bytes);
    }

    void fetch(const TensorInfo& tensor, SourceLayout layout, const std::vector<MatrixCopy>& copies) override {
        const size_t bytes = source_bytes(tensor, layout), stride = stride_of(bytes);
        const size_t batch = std::min<size_t>(MAX_BATCH, staging_bytes_ / stride);
        for (size_t first = 0; first < copies.size(); first += batch) {
            Lane& lane = lanes_[batches_++ % LANES];
            const int count = int(std::min(batch, copies.size() - first));
            if (layout == SourceLayout::PEER_TILES && pinned_peer_) {
                for (int i = 0; i < count; i++) upload(lane, i * stride, copies[first + i].from, bytes);
            } else {
                fill_bounce_buffer(lane, &copies[first], count, bytes);
                upload(lane, 0, lane.bounce.get(), count * stride);
            }
            repack(lane, tensor, layout, &copies[first], count, stride);
            check(GPU(EventRecord)(lane.done.get(), lane.stream.get()), DOING);
            check(GPU(StreamWaitEvent)(device_.stream.get(), lane.done.get(), 0), DOING);
        }
    }

private:
    static constexpr int LANES = 4, MAX_THREADS = 8, SPIN_MICROSECONDS = 1000;
    static constexpr size_t STAGING_BYTES = 8 << 20, BYTES_PER_TASK = 64 << 10;
    static constexpr const char* DOING = "fetching experts";

    struct Lane {
        Stream stream;
        Event done;
        DeviceMemory staging;
        PinnedMemory bounce;
    };

    static size_t stride_of(size_t bytes) { return (bytes + 255) / 256 * 256; }

    static size_t source_bytes(const TensorInfo& tensor, SourceLayout layout) {
        const TensorInfo expert = tensor.one_expert();
        return layout == SourceLayout::FILE_ROWS ? expert.file_bytes : expert.cpu_expert_bytes();
    }

    void upload(Lane& lane, size_t offset, const uint8_t* from, size_t bytes) {
        check(GPU(MemcpyAsync)(lane.staging.get() + offset, from, bytes, GPU(MemcpyHostToDevice), lane.stream.get()),
              DOING);
    }

    void fill_bounce_buffer(Lane& lane, const MatrixCopy* copies, int count, size_t bytes) {
        check(GPU(EventSynchronize)(lane.done.get()), DOING);  // the lane's last DMA may still be reading it
        const int parts = int((bytes + BYTES_PER_TASK - 1) / BYTES_PER_TASK);
        pool_.run(count * parts, [&](int task, int) {
            const size_t matrix = task / parts, offset = task % parts * BYTES_PER_TASK;
            memcpy(lane.bounce.get() + matrix * stride_of(bytes) + offset, copies[matrix].from + offset,
                   bytes - offset < BYTES_PER_TASK ? bytes - offset : BYTES_PER_TASK);
        });
    }

    void repack(Lane& lane, const TensorInfo& tensor, SourceLayout layout, const MatrixCopy* copies, int count,
                size_t stride) {
        with_expert_format(tensor.type, [&](auto format) {
            using Format = decltype(format);
            const int tiles = tensor.one_expert().out_features / 16;
            const int k_tiles = round_up(tensor.in_features, SEGMENT) / WeightTile<Format>::K;
            FetchJob job = {lane.staging.get(), stride,     tensor.in_features,      tiles,
                            k_tiles,            peer_.tile, bool(peer_.signed_bytes)};
            for (int i = 0; i < count; i++) job.to[i] = copies[i].to;
            void (*kernel)(FetchJob) = repack_experts<Format, SourceLayout::FILE_ROWS>;
            if (layout == SourceLayout::PEER_TILES) kernel = repack_experts<Format, SourceLayout::PEER_TILES>;
            check(launch(kernel, count * tiles * k_tiles, 32, 0, lane.stream.get(), false, job), DOING);
        });
    }

    const Device& device_;
    const luce_peer& peer_;
    Pool pool_;
    RegisteredMemory pinned_peer_;
    size_t staging_bytes_, batches_ = 0;
    Lane lanes_[LANES];
};

}  // namespace

std::unique_ptr<ExpertFetcher> open_expert_fetcher(const Device& device, const luce_peer& peer) {
    return std::make_unique<StreamedFetcher>(device, peer);
}
