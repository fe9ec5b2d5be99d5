#pragma once
#include "quants/format.h"

// scale, min (4 bytes) | nibbles (16)
struct Q4_1 : Quantized {
    static constexpr int BLOCK = 32, BYTES = 20, BITS = 4, HEADER_BYTES = 4, MIN_SIGN = 1;

    static LUCE_INLINE int code(const uint8_t* block, int k) { return nibble_of_32(block + 4, k); }
};
