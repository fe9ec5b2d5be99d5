// The rows of DeepSeek V4's caches: fp16, or block-scaled FP8 or FP4. models/minifloats.py is their NumPy reference.
//
// Layout: a row has its last FP16_CHANNELS values first, then a code for each other value, and then a scale byte for
// each BLOCK codes. The first of two 4-bit codes is a byte's low nibble. A row in fp16 has no codes.
#pragma once
#include "common/portable.h"

namespace kv {

LUCE_INLINE float power_of_two(int exponent) { return bits_as<float>(uint32_t(127 + exponent) << 23); }

// A float with a sign and subnormals, and no infinity. MIN_EXPONENT is that of its smallest normal value.
template <int BITS, int MANTISSA_BITS, int MIN_EXPONENT, int MAX>
struct Minifloat {
    static constexpr int LARGEST = MAX, DROPPED_BITS = 23 - MANTISSA_BITS;
    static constexpr uint32_t SIGN = 1 << (BITS - 1), REBIAS = (126 + MIN_EXPONENT) << 23;

    // Rounds to nearest even, and saturates.
    static LUCE_INLINE uint32_t encode(float value) {
        const float magnitude = fminf(fabsf(value), LARGEST);
        // The ULP of this number is that of a subnormal, so adding it does the rounding.
        const float rounder = power_of_two(MIN_EXPONENT + DROPPED_BITS);
        const uint32_t subnormal = bits_as<uint32_t>(magnitude + rounder) - bits_as<uint32_t>(rounder);
        const uint32_t bits = bits_as<uint32_t>(magnitude) - REBIAS;
        const uint32_t normal = (bits + (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS;
        return (magnitude < power_of_two(MIN_EXPONENT) ? subnormal : normal) | (value < 0 ? SIGN : 0);
    }

    static LUCE_INLINE float decode(uint32_t code) {
        const uint32_t rest = code & (SIGN - 1);
        const float magnitude = rest >> MANTISSA_BITS ? bits_as<float>((rest << DROPPED_BITS) + REBIAS)
                                                      : int(rest) * power_of_two(MIN_EXPONENT - MANTISSA_BITS);
        return code & SIGN ? -magnitude : magnitude;
    }
};

using Half = Minifloat<16, 10, -14, 65504>;
using E4M3 = Minifloat<8, 3, -6, 448>;
using E2M1 = Minifloat<4, 1, 0, 6>;

template <int BITS>
struct ElementOf : E4M3 {};
template <>
struct ElementOf<4> : E2M1 {};

// Rows is a RowLayout (codegen/lowering/row_caches.py).
template <class Rows>
struct Row {
    using Element = ElementOf<Rows::BITS>;
    static constexpr int CODED = Rows::SIZE - Rows::FP16_CHANNELS, BLOCKS = CODED / Rows::BLOCK;
    static constexpr int CODES_OFFSET = 2 * Rows::FP16_CHANNELS, SCALES_OFFSET = CODES_OFFSET + CODED * Rows::BITS / 8;
    static_assert(SCALES_OFFSET + BLOCKS <= Rows::BYTES);

    // Returns the scale byte of a block: an E4M3, or the biased exponent of a power of two.
    static LUCE_INLINE uint8_t choose_scale(const float* block) {
        float largest = 0;
        for (int i = 0; i < Rows::BLOCK; i++) largest = fmaxf(largest, fabsf(block[i]));
        const float exact = largest / Element::LARGEST;
        if constexpr (Rows::E4M3_SCALES) return uint8_t(E4M3::encode(fmaxf(exact, 0x1p-9f)));
        else return uint8_t((bits_as<uint32_t>(fmaxf(exact, 0x1p-22f)) + 0x7fffff) >> 23);
    }

    static LUCE_INLINE float scale_of(uint8_t byte) {
        return Rows::E4M3_SCALES ? E4M3::decode(byte) : power_of_two(byte - 127);
    }

    // Replaces a block's values with those that the format holds.
    static LUCE_INLINE void round_block(float* block) {
        const float scale = scale_of(choose_scale(block));
        for (int i = 0; i < Rows::BLOCK; i++) block[i] = Element::decode(Element::encode(block[i] / scale)) * scale;
    }

    // Writes values `first` and `first + 1`. `scales` has the row's scale bytes.
    static LUCE_INLINE void store_pair(uint8_t* row, const float* values, const uint8_t* scales, int first) {
        if (first >= CODED) {
            const uint32_t pair = Half::encode(values[first]) | Half::encode(values[first + 1]) << 16;
            reinterpret_cast<uint32_t*>(row)[(first - CODED) / 2] = pair;
            return;
        }
        const uint8_t byte = scales[first / Rows::BLOCK];
        const float scale = scale_of(byte);
        const uint32_t low = Element::encode(values[first] / scale), high = Element::encode(values[first + 1] / scale);
        if constexpr (Rows::BITS == 4) row[CODES_OFFSET + first / 2] = uint8_t(low | high << 4);
        else reinterpret_cast<uint16_t*>(row + CODES_OFFSET)[first / 2] = uint16_t(low | high << 8);
        if (first % Rows::BLOCK == 0) row[SCALES_OFFSET + first / Rows::BLOCK] = byte;
    }
};

}  // namespace kv
