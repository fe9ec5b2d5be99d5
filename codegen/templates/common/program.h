// A model as tables: its tensors, and the kernel calls that make a pass.
#pragma once
#include <vector>

#include "common/luce.h"
#include "model.h"

enum Region { WEIGHTS, SCRATCH, KV, STATE, DRAFT, NOWHERE };

struct Address {
    Region region = NOWHERE;
    uint64_t offset = 0;
};

struct Call {
    int kernel;
    Address operands[MAX_OPERANDS];
    bool pauses = false;  // it has routed a layer whose experts the host places
};

// How a tensor is kept: as a matrix in the back end's layout, as plain floats, as the bytes of its file, or as the
// address of each expert's packed matrix.
enum class Form { PACKED, FLOATS, AS_FILED, ADDRESSES };

struct TensorSlot {
    WeightType type;
    Form form;
    int outputs, inputs;  // the outputs of all its matrices together
    int matrices;         // one for each expert
    uint64_t file_bytes;
    Address at;
    uint64_t expert_bytes;  // what each of its ADDRESSES leads to

    TensorSlot one_expert() const { return {type, Form::PACKED, outputs / matrices, inputs, 1, file_bytes / matrices, {}, 0}; }
};

// Rows of floats that the host may read and write. The first is the logits.
struct Export {
    Address at;
    int width, stride, most_rows;
};

// An array with `bytes` for each page or slot.
struct CacheBuffer {
    Address at;
    uint64_t bytes;
};

extern const std::vector<CacheBuffer> CACHE_BUFFERS;
extern const std::vector<TensorSlot> TENSORS;
extern const std::vector<Call> BODY_CALLS, HEAD_CALLS, COMMIT_CALLS, DRAFT_CALLS, GROW_CALLS, ACCEPT_CALLS;
extern const std::vector<Export> EXPORTS;

// Where the regions lie once allocated. A buffer in KV or STATE is an array over pages or slots, so offsets scale.
struct Regions {
    uint8_t* base[NOWHERE] = {};
    uint64_t copies[NOWHERE];

    explicit Regions(const luce_options& options) : copies{1, 1, uint64_t(options.pages), uint64_t(options.slots), 1} {}

    uint64_t bytes(Region region) const {
        constexpr uint64_t EACH[] = {WEIGHT_BYTES, SCRATCH_BYTES, KV_PAGE_BYTES, STATE_SLOT_BYTES, DRAFT_BYTES};
        return EACH[region] * copies[region];
    }

    void* resolve(Address at) const {
        return at.region == NOWHERE ? nullptr : base[at.region] + at.offset * copies[at.region];
    }

    // Calls move(to, from, bytes) for each buffer's part of a page or slot. On the host, the parts follow one another.
    template <class Move>
    void copy(Region region, const luce_place& to, const luce_place& from, Move move) const {
        for (const CacheBuffer& buffer : CACHE_BUFFERS) {
            auto part = [&](const luce_place& place) {
                return place.host ? static_cast<uint8_t*>(place.host) + buffer.at.offset
                                  : static_cast<uint8_t*>(resolve(buffer.at)) + place.number * buffer.bytes;
            };
            if (buffer.at.region == region) move(part(to), part(from), buffer.bytes);
        }
    }
};
