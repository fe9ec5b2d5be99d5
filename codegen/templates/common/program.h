// A model as tables: its tensors, and the kernel calls of each stage.
#pragma once
#include <vector>

#include "common/cpu_layout.h"
#include "common/luce.h"
#include "model.h"

// A region is one allocation. Each weight group is a region, from FIRST_WEIGHT_GROUP on.
// LINK is host memory on every back end, for what expert offload exchanges with the host or a peer.
using Region = int;
constexpr Region NO_REGION = -1, SCRATCH = 0, KV = 1, STATE = 2, LINK = 3, FIRST_WEIGHT_GROUP = 4;

struct Address {
    Region region = NO_REGION;
    uint64_t offset = 0;
};

struct Call {
    int kernel;
    Address operands[MAX_OPERANDS];
    // On a GPU, a fused call takes the place of others in passes of few tokens.
    int min_tokens = 1, max_tokens = MAX_TOKENS;

    bool serves(int tokens) const { return tokens >= min_tokens && tokens <= max_tokens; }
};

struct Stage {
    bool all_outputs;  // whether every token of its batch must be an output
    std::vector<Call> calls;
};

// The stages that luce_forward, luce_commit and luce_speculate run. A program's own stages follow them.
enum StageIndex { BODY, HEAD, COMMIT, DRAFT, BUILD_TREE, ACCEPT, FIRST_OWN_STAGE };

// How a tensor is stored: as a matrix repacked for the back end, as fp32, as its bytes in the file, or as a pointer to
// each expert's repacked matrix. The CPU repacks routed experts more compactly than other matrices.
enum class Form { PACKED, PACKED_EXPERTS, FLOATS, RAW, EXPERT_POINTERS };

struct TensorInfo {
    WeightType type;
    Form form;
    int out_features, in_features;  // out_features counts all its matrices together
    int matrices;                   // one for each expert
    uint64_t file_bytes;
    Address address;
    uint64_t expert_bytes;  // with EXPERT_POINTERS, the size of one expert's repacked matrix

    TensorInfo one_expert() const {
        return {type, Form::PACKED_EXPERTS, out_features / matrices, in_features, 1, file_bytes / matrices, {}, 0};
    }

    // The size of a matrix of routed experts in the CPU's layout.
    uint64_t cpu_expert_bytes() const {
        uint64_t row_bytes = 0;
        with_expert_format(type, [&](auto format) {
            using Format = cpu_layout::ExpertFormat<decltype(format)>;
            row_bytes = in_features / Format::BLOCK * cpu_layout::block_bytes<Format>();
        });
        return row_bytes * out_features;
    }
};

// Rows of fp32 values that the host may read and write.
struct Export {
    Address address;
    int width, stride, max_rows;
};

// A buffer with `bytes` for each page or slot.
struct CacheBuffer {
    Address address;
    uint64_t bytes;
};

// A place in the body at which a pass can be suspended. Any other pass overwrites the buffers that are `live` there.
struct LayerCut {
    int call;
    std::vector<CacheBuffer> live;

    uint64_t live_bytes() const {
        uint64_t bytes = 0;
        for (const CacheBuffer& buffer : live) bytes += buffer.bytes;
        return bytes;
    }
};

// A layer whose experts are offloaded (expert_offload.h). The two calls are positions in the body.
struct ExpertLayer {
    int router;
    int resume;  // the first call that must wait for the peer, or else the one after the router
    std::vector<int> tensors;
};

// The offsets in LINK of what expert_link.h describes.
struct ExpertLink {
    uint64_t routing;
    bool has_peer;  // it holds for the peer's own build too
    uint64_t inputs, outputs;
};

extern const std::vector<ExpertLayer> EXPERT_LAYERS;
extern const ExpertLink EXPERT_LINK;
// One for the start of each layer, and one for the body's end.
extern const std::vector<LayerCut> LAYER_CUTS;
extern const std::vector<CacheBuffer> CACHE_BUFFERS;
// The counters of fused kernels, in scratch memory. They are zero between passes.
extern const CacheBuffer COUNTERS;
extern const std::vector<TensorInfo> TENSORS;
extern const Stage STAGES[STAGE_COUNT];
extern const uint64_t REGION_BYTES[REGION_COUNT];  // KV's are for one page, and STATE's for one slot
// luce_open allocates the regions before this one. Any later weight group waits for luce_set_weights_resident.
extern const Region FIRST_DEFERRED_REGION;
extern const std::vector<Export> EXPORTS;

// The allocated regions. A buffer in KV is an array over the pages, so its offset scales with their count.
// The address of a buffer in STATE is that of slot 0, from which kernels find the others with in_slot.
struct Regions {
    uint8_t* base[REGION_COUNT] = {};
    uint64_t pages, slots;

    explicit Regions(const luce_options& options) : pages(options.pages), slots(options.slots) {}

    uint64_t bytes(Region region) const {
        if (region == STATE) return SLOT_PAGES ? 0 : REGION_BYTES[STATE] * slots;
        return REGION_BYTES[region] * (region == KV ? pages : 1);
    }

    void* resolve(Address address) const {
        if (address.region == NO_REGION) return nullptr;
        if constexpr (SLOT_PAGES > 0) {
            // Pooled slots are the last pages. A state buffer's offset counts through the stripes of slot 0.
            if (address.region == STATE) {
                // As constants these would make nvcc warn of a division by zero in builds that discard this branch.
                uint64_t stripe_bytes = SLOT_STRIDE, slot_pages = SLOT_PAGES;
                uint64_t page = address.offset / stripe_bytes * pages + pages - slots * slot_pages;
                return base[KV] + page * (stripe_bytes / slot_pages) + address.offset % stripe_bytes;
            }
        }
        return base[address.region] + address.offset * (address.region == KV ? pages : 1);
    }

    // Calls move(to, from, bytes) for each buffer's part of a page or slot. In host memory the parts are in order.
    template <class Move>
    void copy(Region region, const luce_cache_location& to, const luce_cache_location& from, Move move) const {
        uint64_t host_offset = 0;
        for (const CacheBuffer& buffer : CACHE_BUFFERS) {
            if (buffer.address.region != region) continue;
            uint64_t stride = region == STATE ? SLOT_STRIDE : buffer.bytes;
            auto part = [&](const luce_cache_location& location) {
                return location.host ? static_cast<uint8_t*>(location.host) + host_offset
                                     : static_cast<uint8_t*>(resolve(buffer.address)) + location.index * stride;
            };
            move(part(to), part(from), buffer.bytes);
            host_offset += buffer.bytes;
        }
    }

    // Calls visit(start, saved, bytes) for each buffer that is live at the cut. Their saved copies are in order.
    template <class Visit>
    void for_each_live_buffer(const LayerCut& cut, uint8_t* saved, Visit visit) const {
        for (const CacheBuffer& buffer : cut.live) {
            visit(resolve(buffer.address), saved, buffer.bytes);
            saved += buffer.bytes;
        }
    }

    // Calls visit(start, bytes) for each stripe of a pooled slot.
    template <class Visit>
    void for_each_stripe(int slot, Visit visit) const {
        for (int stripe = 0; stripe < SLOT_STRIPES; stripe++)
            visit(in_slot(static_cast<uint8_t*>(resolve({STATE, stripe * SLOT_STRIDE})), slot), SLOT_STRIDE);
    }
};
