#pragma once
#include "quants/codebook.h"
#include "quants/codebooks/iq3_s.h"

// scale (2 bytes) | the indices' low bytes (64) | their ninth bits (8) | signs (32) | the groups' nibbles (4)
struct IQ3_S : Codebook<IQ3_S, 32>, IQ3_S_Table {
    static constexpr int BYTES = 110, BITS = 4, ENTRY = 4, INDEX_BITS = 9, RANK_STEP = 2;

    static LUCE_INLINE int index(const uint8_t* block, int entry) {
        return block[2 + entry] | bit_of(block + 66, entry) << 8;
    }
    static LUCE_INLINE int signs(const uint8_t* block, int octet) { return block[74 + octet]; }
    static LUCE_INLINE int nibble(const uint8_t* block, int group) { return nibble_at(block + 106, group); }

    // The levels are the odd numbers up to 15, and their negatives.
    static LUCE_INLINE constexpr uint32_t levels(int quad) {
        return quad == 0 ? 0x07050301 : quad == 1 ? 0x0f0d0b09 : quad == 2 ? 0xf9fbfdff : 0xf1f3f5f7;
    }
};
