// The codes of a quantized tile: 16 outputs by 256 inputs, in eight PARTS of 32. Each way to store them has
//
//   BYTES, BOOK_BYTES         its size, and that of the table which it looks levels up in
//   words(tile, book, part)   a lane's four words of a part, as int8 levels; the parts must be asked for in order
//   pack(tile, block)         by a warp, from block(row, k): the file's block that holds that weight, or null for a zero
#pragma once
#include <type_traits>

#include "gpu/op.h"

constexpr int PARTS = 8, PLANE_BYTES = 32 * 16;
using Words = Pack<uint32_t, 4>;

// Writes a plane from first_part on: each word holds `width` bits of four weights from each of 8 / width parts. They
// take a byte's bits in turn, unless they are INDICES for look_up().
template <bool INDICES, class Bits>
DEVICE void pack_plane(uint8_t* plane, int width, int first_part, Bits bits) {
    for (int word = 0; word < 4; word++) {
        uint32_t packed = 0;
        for (int part = 0; part < 8 / width; part++)
            for (int i = 0; i < 4; i++) {
                uint32_t own = bits(Layout::row(Layout::own_of_word(word)), (first_part + part) * 32 + Layout::byte_of_word(word) + i);
                packed |= own << (INDICES ? 4 * index_nibble(part, i) : 8 * i + part * width);
            }
        reinterpret_cast<uint32_t*>(plane + lane_index() * 16)[word] = packed;
    }
}

// Codes cut into planes of 8, 4, 2 or 1 bits. Those of width W take W x 32 lanes x 16 bytes, so a shift and a mask turn
// a lane's 16 bytes into its four words of a part.
template <class Format>
struct PlaneCodes {
    static constexpr int BYTES = Format::BITS * PLANE_BYTES, BOOK_BYTES = 0;
    // Signed codes sit at the top of their byte, where they need no sign extension, and the scale makes up for it.
    static constexpr int LIFT = Format::ZERO ? 8 - Format::BITS : 0;
    static_assert(Format::ZERO == 0 || Format::ZERO == 1 << (Format::BITS - 1));
    static_assert(!Format::TABLE || Format::BITS == 4);

    Words planes[Format::BITS];

    // The planes of this width hold a code's bits from low_bit(), and start at plane index low_bit() too.
    static DEVICE constexpr int low_bit(int width) { return Format::BITS & ~(2 * width - 1); }

    DEVICE Words words(const uint8_t* tile, const uint32_t*, int part) {
        Words levels = {};
        UNROLL for (int width = 8; width > 0; width /= 2) {
            if (!(Format::BITS & width)) continue;
            int plane = low_bit(width) + part * width / 8, from = part * width % 8, to = low_bit(width) + LIFT;
            if (from == 0) planes[plane] = Words::load(tile + plane * PLANE_BYTES + lane_index() * 16);
            UNROLL for (int word = 0; word < 4; word++) {
                if constexpr (Format::TABLE) {
                    constexpr uint32_t LEVELS[4] = {Format::levels(0), Format::levels(1), Format::levels(2), Format::levels(3)};
                    levels[word] = look_up(LEVELS, planes[plane][word], part % 2);
                } else {
                    uint32_t moved = from > to ? planes[plane][word] >> (from - to) : planes[plane][word] << (to - from);
                    levels[word] |= moved & 0x01010101u * (((1 << width) - 1) << to);
                }
            }
        }
        return levels;
    }

    template <class Block>
    static DEVICE void pack(uint8_t* tile, Block block) {
        for (int plane = 0; plane < Format::BITS; plane++) {
            int width = 8;
            while (!(Format::BITS & width) || plane >= low_bit(width) + width) width /= 2;
            pack_plane<Format::TABLE>(tile + plane * PLANE_BYTES, width, (plane - low_bit(width)) * 8 / width, [&](int row, int k) {
                const uint8_t* at = block(row, k);
                return at ? (Format::code(at, k % Format::BLOCK) ^ Format::ZERO) >> low_bit(width) & ((1 << width) - 1) : 0;
            });
        }
    }
};

// A plane of signs, then the indices into a codebook (quants/codebook.h). A slot has the indices of one row at the same
// place in every part. Their low bytes are [2][slot][4 parts], and their other bits follow, HIGH bytes for each slot.
template <class Format>
struct BookCodes {
    static constexpr int ENTRY = Format::ENTRY, HIGH = Format::INDEX_BITS - 8, SLOTS = 16 * 32 / ENTRY, LIFT = 0;
    static constexpr int LOWS_AT = PLANE_BYTES, HIGHS_AT = LOWS_AT + PARTS * SLOTS;
    static constexpr int BYTES = HIGHS_AT + HIGH * SLOTS, BOOK_BYTES = ENTRY << Format::INDEX_BITS;
    using High = std::conditional_t<HIGH == 2, uint16_t, uint8_t>;

    Words signs, lows, highs = {};

    // The slots that a warp reads together lie together.
    static DEVICE int slot_of(int row, int byte) { return ((byte / 16 * 16 + row) * 16 + byte % 16) / ENTRY; }

    DEVICE Words words(const uint8_t* tile, const uint32_t* book, int part) {
        Words levels;
        if (part == 0) signs = Words::load(tile + lane_index() * 16);
        UNROLL for (int word = 0; word < 4; word++) {
            int byte = Layout::byte_of_word(word), slot = slot_of(Layout::row(Layout::own_of_word(word)), byte);
            if (part % 4 == 0) lows[word] = reinterpret_cast<const uint32_t*>(tile + LOWS_AT)[part / 4 * SLOTS + slot];
            if (HIGH && part == 0) highs[word] = reinterpret_cast<const High*>(tile + HIGHS_AT)[slot];
            uint32_t index = (lows[word] >> part % 4 * 8 & 255) | (highs[word] >> part * HIGH & ((1 << HIGH) - 1)) << 8;
            // No magnitude is zero, so negating one carries into no other.
            uint32_t negative = signs[word] >> part & 0x01010101;
            levels[word] = (book[index * (ENTRY / 4) + byte % ENTRY / 4] ^ negative * 255) + negative;
        }
        return levels;
    }

    template <class Block>
    static DEVICE void pack(uint8_t* tile, Block block) {
        pack_plane<false>(tile, 1, 0, [&](int row, int k) { return block(row, k) ? Format::is_negative(block(row, k), k) : 0; });
        for (int i = lane_index(); i < SLOTS; i += 32) {
            int row = i % 16, byte = i / 16 * ENTRY, slot = slot_of(row, byte), high = 0;
            for (int part = 0; part < PARTS; part++) {
                int index = block(row, 0) ? Format::index(block(row, 0), (32 * part + byte) / ENTRY) : 0;
                tile[LOWS_AT + (part / 4 * SLOTS + slot) * 4 + part % 4] = uint8_t(index);
                high |= index >> 8 << part * HIGH;
            }
            if constexpr (HIGH > 0) reinterpret_cast<High*>(tile + HIGHS_AT)[slot] = High(high);
        }
    }
};
