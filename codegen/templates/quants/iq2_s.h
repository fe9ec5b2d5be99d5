#pragma once
#include "quants/codebook.h"
#include "quants/codebooks/iq2_s.h"

// scale (2 bytes) | the indices' low bytes (32) | signs (32) | the indices' top two bits (8) | the groups' nibbles (8)
struct IQ2_S : TwoBitCodebook<IQ2_S, 16>, IQ2_S_Table {
    static constexpr int BYTES = 82, INDEX_BITS = 10;

    static LUCE_INLINE int index(const uint8_t* block, int entry) {
        return block[2 + entry] | (block[66 + entry / 4] >> entry % 4 * 2 & 3) << 8;
    }
    static LUCE_INLINE int signs(const uint8_t* block, int octet) { return block[34 + octet]; }
    static LUCE_INLINE int nibble(const uint8_t* block, int group) { return nibble_at(block + 74, group); }
};
