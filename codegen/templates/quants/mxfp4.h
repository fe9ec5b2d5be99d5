#pragma once
#include "quants/format.h"

// exponent (1 byte) | nibbles (16)
// The scale is 2^(exponent - 128).
struct MXFP4 : E2M1 {
    static constexpr bool CUSTOM_HEADER = true, BF16_SCALE = true;
    static constexpr int BLOCK = 32, BYTES = 17, HEADER_BYTES = 2;

    static LUCE_INLINE uint8_t header_byte(const uint8_t* block, int i) {
        return (block[0] < 2 ? 0x20 << block[0] : (block[0] - 1) << 7) >> 8 * i;
    }
    static LUCE_INLINE int code(const uint8_t* block, int k) { return nibble_of_32(block + 1, k); }
};
