#pragma once
#include "quants/codebook.h"
#include "quants/codebooks/iq2_xxs.h"

// scale (2 bytes) | for each 32 weights: four indices (4), their signs and the group's nibble (4)
struct IQ2_XXS : TwoBitCodebook<IQ2_XXS, 32>, IQ2_XXS_Table {
    static constexpr int BYTES = 66, INDEX_BITS = 8;

    static LUCE_INLINE int index(const uint8_t* block, int entry) { return block[2 + entry / 4 * 8 + entry % 4]; }
    static LUCE_INLINE int signs(const uint8_t* block, int octet) { return signs_in(block + 6 + octet / 4 * 8, octet); }
    static LUCE_INLINE int nibble(const uint8_t* block, int group) { return block[9 + 8 * group] >> 4; }
};
