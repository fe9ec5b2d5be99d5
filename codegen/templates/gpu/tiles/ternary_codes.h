// The codes of an IQ1 type (quants/ternary.h) in a weight tile. The interface is that of codes.h.
//
// A slot is one row's entry at the same offset in every K step. Slots are numbered [4 entries][16 rows], so those that
// a warp reads together lie in different banks. The indices' low bytes are stored as [2][slot][4 K steps].
// A slot's eight fields of HIGH_BITS follow, first the low 16 bits of every slot and then the rest.
#pragma once
#include "gpu/tiles/codes.h"

template <class Format>
struct TernaryCodes {
    static constexpr int HIGH = Format::HIGH_BITS, SLOTS = 64, SHIFT = 0;
    static constexpr int HIGHS_OFFSET = K_STEPS * SLOTS, RESTS_OFFSET = HIGHS_OFFSET + 2 * SLOTS;
    static constexpr int BYTES = HIGHS_OFFSET + HIGH * SLOTS;
    static constexpr int CODEBOOK_BYTES = 4 * Format::CODEBOOK_ENTRIES;
    using Rest = std::conditional_t<HIGH == 4, uint16_t, uint8_t>;

    Registers lows, highs;

    // `header` has the block header of each of the lane's rows.
    template <class Headers>
    DEVICE Registers unpack(const uint8_t* tile, CodebookView codebook, int k_step, const Headers& header) {
        Registers levels;
        UNROLL for (int reg = 0; reg < 4; reg++) {
            const int lane_row = Layout::lane_row_of_a(reg), byte = Layout::byte_of_a(reg);
            const int slot = byte / 8 * 16 + Layout::row(lane_row);
            if (k_step % 4 == 0) lows[reg] = reinterpret_cast<const uint32_t*>(tile)[k_step / 4 * SLOTS + slot];
            if (k_step == 0)
                highs[reg] = reinterpret_cast<const uint16_t*>(tile + HIGHS_OFFSET)[slot] |
                             uint32_t(reinterpret_cast<const Rest*>(tile + RESTS_OFFSET)[slot]) << 16;
            const uint32_t high = highs[reg] >> HIGH * k_step;
            const uint32_t entry = codebook[(lows[reg] >> k_step % 4 * 8 & 255) | (high & 7) << 8];
            uint32_t negative_delta = high >> 3 & 1;
            if constexpr (HIGH == 3) negative_delta = Format::header_delta(header[lane_row][0], k_step);
            // This subtracts 9 from each byte, with no borrow between the bytes.
            levels[reg] = (Format::offset_levels(entry, byte % 8 / 4, negative_delta) + 0x77777777) ^ 0x80808080;
        }
        return levels;
    }

    template <class Block>
    static DEVICE void pack(uint8_t* tile, Block block) {
        for (int slot = lane_index(); slot < SLOTS; slot += 32) {
            const auto source = block(slot % 16, 0);
            uint32_t high = 0;
            for (int k_step = 0; k_step < K_STEPS; k_step++) {
                const int entry = 4 * k_step + slot / 16;
                tile[4 * (k_step / 4 * SLOTS + slot) + k_step % 4] = source ? uint8_t(Format::index(source, entry)) : 0;
                high |= source ? uint32_t(Format::high_bits(source, entry)) << HIGH * k_step : 0;
            }
            reinterpret_cast<uint16_t*>(tile + HIGHS_OFFSET)[slot] = uint16_t(high);
            reinterpret_cast<Rest*>(tile + RESTS_OFFSET)[slot] = Rest(high >> 16);
        }
    }
};
