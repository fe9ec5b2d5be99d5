#pragma once
#include "quants/format.h"

// scale (2 bytes) | nibbles (16)
struct IQ4_NL : NonLinear4 {
    static constexpr int BLOCK = 32, BYTES = 18, HEADER_BYTES = 2;

    static LUCE_INLINE int code(const uint8_t* block, int k) { return nibble_of_32(block + 2, k); }
};
