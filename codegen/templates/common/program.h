// A model as tables: its tensors, and the kernel calls that make a pass.
#pragma once
#include <vector>

#include "common/luce.h"
#include "model.h"

enum Region { WEIGHTS, SCRATCH, KV, STATE, NOWHERE };

struct Address {
    Region region = NOWHERE;
    uint64_t offset = 0;
};

struct Call {
    int kernel;
    Address operands[MAX_OPERANDS];
};

struct TensorSlot {
    WeightType type;
    bool packed;  // a matrix in the back end's layout, or else plain floats
    int outputs, inputs;
    uint64_t file_bytes, offset;
};

extern const std::vector<TensorSlot> TENSORS;
extern const std::vector<Call> BODY, HEAD, COMMIT;
extern const Address LOGITS;

// Where the regions lie once allocated. A buffer in KV or STATE is an array over pages or slots, so offsets scale.
struct Regions {
    uint8_t* base[NOWHERE] = {};
    uint64_t copies[NOWHERE];

    explicit Regions(const luce_options& options) : copies{1, 1, uint64_t(options.pages), uint64_t(options.slots)} {}

    uint64_t bytes(Region region) const {
        constexpr uint64_t EACH[] = {WEIGHT_BYTES, SCRATCH_BYTES, KV_PAGE_BYTES, STATE_SLOT_BYTES};
        return EACH[region] * copies[region];
    }

    void* resolve(Address at) const {
        return at.region == NOWHERE ? nullptr : base[at.region] + at.offset * copies[at.region];
    }
};
