#pragma once
#include "quants/codebooks/iq1_s.h"
#include "quants/ternary.h"

// scale (2 bytes) | the indices' low bytes (32) | for each 32 weights: their top bits, n and the delta's sign (2)
struct IQ1_S : Ternary<IQ1_S, 32>, IQ1_S_Table {
    static constexpr int BYTES = 50, HIGH_BITS = 3, HEADER_BYTES = 6, SCALE_OFFSET = 4;

    static LUCE_INLINE int index(const uint8_t* block, int entry) {
        return block[2 + entry] | (uint16_at(block + 34, entry / 4) >> entry % 4 * 3 & 7) << 8;
    }
    static LUCE_INLINE int nibble(const uint8_t* block, int group) { return block[35 + 2 * group] >> 4; }
    static LUCE_INLINE bool has_negative_delta(const uint8_t* block, int entry) { return nibble(block, entry / 4) & 8; }

    // The header's first word has four groups' n and sign in its low nibbles, and the next four in its high nibbles.
    static LUCE_INLINE uint8_t header_byte(const uint8_t* block, int i) {
        return i < SCALE_OFFSET ? nibble(block, i) | nibble(block, i + 4) << 4 : block[i - SCALE_OFFSET];
    }
    static LUCE_INLINE uint32_t scales(const uint32_t* header, int quad) { return odd_scales(header[0] >> 4 * quad); }

    template <class Word>
    static LUCE_INLINE Word header_delta(Word first_word, int group) {
        return first_word >> (group % 4 * 8 + group / 4 * 4 + 3) & 1;
    }
};
