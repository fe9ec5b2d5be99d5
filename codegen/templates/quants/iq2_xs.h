#pragma once
#include "quants/codebook.h"
#include "quants/codebooks/iq2_xs.h"

// scale (2 bytes) | for each 8 weights, nine bits of index and seven signs (64) | the groups' nibbles (8)
struct IQ2_XS : TwoBitCodebook<IQ2_XS, 16>, IQ2_XS_Table {
    static constexpr int BYTES = 74, INDEX_BITS = 9;

    static LUCE_INLINE int index(const uint8_t* block, int entry) {
        return block[2 + 2 * entry] | (block[3 + 2 * entry] & 1) << 8;
    }
    static LUCE_INLINE int signs(const uint8_t* block, int octet) { return with_parity(block[3 + 2 * octet] >> 1); }
    static LUCE_INLINE int nibble(const uint8_t* block, int group) { return nibble_at(block + 66, group); }
};
