#pragma once
#include "quants/format.h"

// scale (2 bytes) | top two bits of the eight groups' scales (2) | their nibbles (4) | the weights' nibbles (128)
struct IQ4_XS : NonLinear4 {
    static constexpr int BLOCK = 256, BYTES = 136, HEADER_BYTES = 8;

    static LUCE_INLINE int code(const uint8_t* block, int k) { return nibble_of_32(block + 8 + k / 32 * 16, k % 32); }

    static LUCE_INLINE uint32_t scales(const uint32_t* header, int quad) {
        uint32_t low = header[1] >> 16 * quad & 0xffff, high = header[0] >> (16 + 8 * quad) & 0xff;
        low = (low | low << 8) & 0x00ff00ff;
        low = (low | low << 4) & 0x0f0f0f0f;
        high = (high << 4 | high << 10 | high << 16 | high << 22) & 0x30303030;
        return less_32(low | high);
    }
};
