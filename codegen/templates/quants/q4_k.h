#pragma once
#include "quants/format.h"

// header (16 bytes) | nibbles (128)
struct Q4_K : SixBitGroups {
    static constexpr int BYTES = 144, BITS = 4;

    static LUCE_INLINE int code(const uint8_t* block, int k) { return nibble(block + 16, k); }
};
