#pragma once
#include "quants/codebooks/iq1_m.h"
#include "quants/ternary.h"

// the indices' low bytes (32) | a nibble for each index: its top bits and its delta's sign (16)
// | for each 64 weights: four groups' n, below a nibble of the scale (2)
struct IQ1_M : Ternary<IQ1_M, 16>, IQ1_M_Table {
    static constexpr int BYTES = 56, HIGH_BITS = 4, HEADER_BYTES = 8, SCALE_OFFSET = 6;

    static LUCE_INLINE int nibble(const uint8_t* block, int entry) {
        return block[32 + entry / 2] >> entry % 2 * 4 & 15;
    }
    static LUCE_INLINE int index(const uint8_t* block, int entry) {
        return block[entry] | nibble(block, entry) % 8 << 8;
    }
    static LUCE_INLINE bool has_negative_delta(const uint8_t* block, int entry) { return nibble(block, entry) & 8; }

    // Byte i < 4 of the header has the n of groups i and i + 4, and two bits of group i + 8's.
    // The next two bytes have a nibble for each i, with group i + 12's n and the remaining bit. The scale follows.
    static LUCE_INLINE uint8_t header_byte(const uint8_t* block, int i) {
        auto n = [&](int group) { return uint16_at(block + 48, group / 4) >> group % 4 * 3 & 7; };
        auto rest = [&](int first) { return n(first + 12) | n(first + 8) >> 2 << 3; };
        if (i < 4) return uint8_t(n(i) | n(i + 4) << 3 | n(i + 8) << 6);
        if (i < SCALE_OFFSET) return rest(i - 4) | rest(i - 2) << 4;
        const uint8_t* pair = block + 48 + 4 * (i - SCALE_OFFSET);
        return pair[1] >> 4 | (pair[3] & 0xf0);
    }

    static LUCE_INLINE uint32_t scales(const uint32_t* header, int quad) {
        uint32_t rest = (header[1] & 0x0f0f) | (header[1] << 12 & 0x0f0f0000);
        uint32_t third = (header[0] >> 6 & 0x03030303) | (rest >> 1 & 0x04040404);
        return odd_scales(quad < 2 ? header[0] >> 3 * quad : quad == 2 ? third : rest);
    }
};
