#pragma once
#include "quants/codebook.h"
#include "quants/codebooks/iq3_xxs.h"

// scale (2 bytes) | indices (64) | for each 32 weights, their signs and the group's nibble (32)
struct IQ3_XXS : Codebook<IQ3_XXS, 32>, IQ3_XXS_Table {
    static constexpr int BYTES = 98, BITS = 4, ENTRY = 4, INDEX_BITS = 8, RANK_STEP = 8;
    static constexpr float SCALE_FACTOR = 0.25f;

    static LUCE_INLINE int index(const uint8_t* block, int entry) { return block[2 + entry]; }
    static LUCE_INLINE int signs(const uint8_t* block, int octet) {
        return signs_in(block + 66 + octet / 4 * 4, octet);
    }
    static LUCE_INLINE int nibble(const uint8_t* block, int group) { return block[69 + 4 * group] >> 4; }

    // The levels are 4, 12, 20, 28, 36, 44, 52, 62, and their negatives.
    static LUCE_INLINE constexpr uint32_t levels(int quad) {
        return quad == 0 ? 0x1c140c04 : quad == 1 ? 0x3e342c24 : quad == 2 ? 0xe4ecf4fc : 0xc2ccd4dc;
    }
};
