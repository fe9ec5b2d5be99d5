#pragma once
#include "quants/format.h"

// header (16 bytes) | fifth bits, one bit position for each group (32) | nibbles (128)
struct Q5_K : SixBitGroups {
    static constexpr int BYTES = 176, BITS = 5;

    static LUCE_INLINE int code(const uint8_t* block, int k) {
        return nibble(block + 48, k) | (block[16 + k % 32] >> k / 32 & 1) << 4;
    }
};
