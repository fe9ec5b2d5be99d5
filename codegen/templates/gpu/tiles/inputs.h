// A product's inputs, rounded for the matrix instructions by the op that makes them.
//
// Layout: [step][MAX_ROWS][STRIDE] bytes, so a block copies a step of its rows to shared memory in one run. A step of
// a row is 256 bytes of values. In the int8 encodings the sum of each 16 follows as a half, for the weights' mins, and
// then the float scales. Each STRIDE is an odd multiple of 16, which spreads eight rows over all banks.
#pragma once
#include <type_traits>

#include "gpu/op.h"

// Ops hand values on in spans of 256: one warp, eight to a lane.
constexpr int SPAN = 256, STEP_BYTES = 256, SUMS_AT = 256, SCALES_AT = 288;
using Eight = Pack<float, 8>;

struct Q256 {
    static constexpr int STRIDE = 304, SCALE_EVERY = 256;
};

// Its sums are already multiplied by their scales.
struct Q32 {
    static constexpr int STRIDE = 336, SCALE_EVERY = 32;
};

struct Halves {
    static constexpr int STRIDE = 272;
};

template <class Encoding>
LUCE_INLINE constexpr int input_offset(int step, int row) {
    return (step * MAX_ROWS + row) * Encoding::STRIDE;
}

// One value in each encoding that the matrices which read it need; the others are null.
struct Encoded {
    uint8_t *q256, *q32, *halves;

    template <class Encoding>
    DEVICE const uint8_t* of() const {
        return std::is_same_v<Encoding, Q256> ? q256 : std::is_same_v<Encoding, Q32> ? q32 : halves;
    }

    DEVICE void store(int row, int span, const Eight& values) const {
        if (q256) store_bytes<Q256>(q256 + input_offset<Q256>(span, row), values);
        if (q32) store_bytes<Q32>(q32 + input_offset<Q32>(span, row), values);
        if (halves) {
            Pack<uint32_t, 4> words;
            UNROLL for (int i = 0; i < 4; i++) words[i] = pack_halves(within_half(values[2 * i]), within_half(values[2 * i + 1]));
            words.store(halves + input_offset<Halves>(2 * span + lane_index() / 16, row) + lane_index() % 16 * 16);
        }
    }

    template <class Encoding>
    static DEVICE void store_bytes(uint8_t* step, const Eight& values) {
        constexpr int LANES = Encoding::SCALE_EVERY / 8;
        int lane = lane_index();
        float largest = 1e-30f;
        UNROLL for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(values[i]));
        largest = warp_max<LANES>(largest);
        float scale = largest * (1.f / 127), inverse = __fdividef(127.f, largest);
        Pack<uint32_t, 2> words = {};
        int sum = 0;
        UNROLL for (int i = 0; i < 8; i++) {
            int level = __float2int_rn(values[i] * inverse);
            sum += level;
            words[i / 4] |= uint32_t(level & 255) << i % 4 * 8;
        }
        words.store(step + 8 * lane);
        float sum_of_16 = float(warp_sum<2>(sum));
        if (lane % 2 == 0) reinterpret_cast<uint16_t*>(step + SUMS_AT)[lane / 2] = to_half(LANES == 32 ? sum_of_16 : within_half(sum_of_16 * scale));
        if (lane % LANES == 0) reinterpret_cast<float*>(step + SCALES_AT)[lane / LANES] = scale;
    }
};
