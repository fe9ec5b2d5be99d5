// The quantized codes of a weight tile: 16 outputs by 256 inputs, in eight K_STEPS of 32, each one MMA deep.
//
// Codes are stored in fragment order, so a lane gets its A fragment from its own 16-byte loads, with no shuffle.
// There are two storage schemes here, PlaneCodes and CodebookCodes, and a third in ternary_codes.h. Each defines:
//
//   BYTES, CODEBOOK_BYTES            the size of the codes, and of their codebook if they have one
//   unpack(tile, codebook, k_step)   a lane's four registers of int8 levels; the K steps must be unpacked in order
//   pack(tile, block)                repacks a tile, by a whole warp. block(row, k) is the GGUF block that holds
//                                    that weight, or null for padding
#pragma once
#include <type_traits>

#include "gpu/op.h"

constexpr int K_STEPS = 8, PLANE_BYTES = 32 * 16;
using Registers = Pack<uint32_t, 4>;

// A lane's view of a codebook whose words are each replicated.
// Lanes that use different copies never conflict on a bank.
struct CodebookView {
    const uint32_t* first;
    int copies;

    DEVICE uint32_t operator[](uint32_t word) const { return first[word * copies]; }
};

// Writes one bit plane, starting at first_k_step. Each word holds `width` bits of four weights from each of 8 / width
// K steps. The steps take successive bits of each byte, unless they are INDICES, which are in lookup_bytes()'s order.
template <bool INDICES, class Bits>
DEVICE void pack_plane(uint8_t* plane, int width, int first_k_step, Bits bits) {
    for (int reg = 0; reg < 4; reg++) {
        uint32_t packed = 0;
        for (int k_step = 0; k_step < 8 / width; k_step++)
            for (int i = 0; i < 4; i++) {
                uint32_t field = bits(Layout::row(Layout::lane_row_of_a(reg)),
                                      (first_k_step + k_step) * 32 + Layout::byte_of_a(reg) + i);
                packed |= field << (INDICES ? 4 * index_nibble(k_step, i) : 8 * i + k_step * width);
            }
        reinterpret_cast<uint32_t*>(plane + lane_index() * 16)[reg] = packed;
    }
}

// A type's 16 levels, in the order that lookup_bytes() needs: the negative ones at 4 to 7 and at 12 to 15.
template <class Format>
struct LevelTable {
    uint32_t words[4] = {0, 0x80808080, 0, 0x80808080};
    uint64_t indices = 0;  // a nibble for each code: its index in the table

    DEVICE constexpr LevelTable() {
        int placed[2] = {};
        for (int code = 0; code < 16; code++) {
            uint32_t level = level_of(code), negative = level >> 7;
            int first = 0;
            while (level_of(first) != level) first++;
            int index = first < code ? index_of(first) : placed[negative] / 4 * 8 + 4 * negative + placed[negative] % 4;
            placed[negative] += first == code;
            words[index / 4] |= level << index % 4 * 8;
            indices |= uint64_t(index) << 4 * code;
        }
    }

    static DEVICE constexpr uint32_t level_of(int code) { return Format::levels(code / 4) >> code % 4 * 8 & 255; }
    DEVICE constexpr int index_of(int code) const { return indices >> 4 * code & 15; }
};

// Codes split into bit planes of 8, 4, 2 or 1 bits, whose widths sum to BITS. The planes of width W take
// W x 32 lanes x 16 bytes, so a shift and a mask turn a lane's 16 bytes into its four registers of a K step.
template <class Format>
struct PlaneCodes {
    static constexpr int BYTES = Format::BITS * PLANE_BYTES;
    static constexpr int CODEBOOK_BYTES = 0;
    // A signed code is placed in the top bits of its byte, where it needs no sign extension. The scale compensates.
    static constexpr int SHIFT = Format::ZERO_POINT ? 8 - Format::BITS : 0;
    static_assert(Format::ZERO_POINT == 0 || Format::ZERO_POINT == 1 << (Format::BITS - 1));
    static_assert(!Format::TABLE || Format::BITS == 4);

    Registers planes[Format::BITS];

    // The planes of this width hold a code's bits from low_bit() up. The first of them has index low_bit() too.
    static DEVICE constexpr int low_bit(int width) { return Format::BITS & ~(2 * width - 1); }

    DEVICE Registers unpack(const uint8_t* tile, CodebookView, int k_step) {
        Registers levels = {};
        UNROLL for (int width = 8; width > 0; width /= 2) {
            if (!(Format::BITS & width)) continue;
            int plane = low_bit(width) + k_step * width / 8;
            int from = k_step * width % 8;
            int to = low_bit(width) + SHIFT;
            if (from == 0) planes[plane] = Registers::load(tile + plane * PLANE_BYTES + lane_index() * 16);
            UNROLL for (int reg = 0; reg < 4; reg++) {
                if constexpr (Format::TABLE) {
                    constexpr LevelTable<Format> TABLE;
                    levels[reg] = lookup_bytes(TABLE.words, planes[plane][reg], k_step % 2);
                } else {
                    uint32_t moved = from > to ? planes[plane][reg] >> (from - to) : planes[plane][reg] << (to - from);
                    levels[reg] |= moved & 0x01010101u * (((1 << width) - 1) << to);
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
            pack_plane<Format::TABLE>(
                tile + plane * PLANE_BYTES, width, (plane - low_bit(width)) * 8 / width, [&](int row, int k) {
                    const auto at = block(row, k);
                    return at ? stored(Format::code(at, k % Format::BLOCK)) >> low_bit(width) & ((1 << width) - 1) : 0;
                });
        }
    }

    static DEVICE int stored(int code) {
        if constexpr (Format::TABLE) {
            constexpr LevelTable<Format> TABLE;
            return TABLE.index_of(code);
        } else {
            return code ^ Format::ZERO_POINT;
        }
    }
};

// The codes of a codebook type (quants/codebook.h): a bit plane of signs, and then the indices into the codebook.
//
// A slot holds the indices of one row at the same offset in every K step. The indices' low bytes are stored as
// [2][slot][4 K steps]. Their remaining HIGH bits follow as [HIGH][QUADS] words. Each of those words serves four slots,
// and has a byte for each of four K steps.
template <class Format>
struct CodebookCodes {
    static constexpr int ENTRY = Format::ENTRY;
    static constexpr int HIGH = Format::INDEX_BITS - 8;
    static constexpr int SLOTS = 16 * 32 / ENTRY;
    static constexpr int QUADS = SLOTS / 4;
    static constexpr int SHIFT = 0;
    static constexpr int LOWS_OFFSET = PLANE_BYTES;
    static constexpr int HIGHS_OFFSET = LOWS_OFFSET + K_STEPS * SLOTS;
    static constexpr int BYTES = HIGHS_OFFSET + HIGH * SLOTS;
    static constexpr int CODEBOOK_BYTES = ENTRY << Format::INDEX_BITS;

    Registers signs, lows, highs = {};

    // The slots that a warp reads together are adjacent, which avoids bank conflicts.
    static DEVICE int quarter_of(int row, int byte) { return byte / 16 * 2 + row / 8; }
    static DEVICE int quad_of(int row, int byte) { return (row % 8 * 16 + byte % 16) / ENTRY; }
    static DEVICE int low_word(int half, int quarter, int quad) { return half * SLOTS + quarter * QUADS + quad; }
    static DEVICE int high_word(int half, int quad) { return half * HIGH / 2 * QUADS + quad; }
    static DEVICE int high_shift(int half, int quarter) { return 4 * half * HIGH % 8 + quarter * HIGH; }

    DEVICE Registers unpack(const uint8_t* tile, CodebookView codebook, int k_step) {
        auto word_at = [&](int start, int index) { return reinterpret_cast<const uint32_t*>(tile + start)[index]; };
        Registers levels;
        if (k_step == 0) signs = Registers::load(tile + lane_index() * 16);
        UNROLL for (int reg = 0; reg < 4; reg++) {
            int row = Layout::row(Layout::lane_row_of_a(reg));
            int byte = Layout::byte_of_a(reg);
            if (int half = k_step / 4, quarter = quarter_of(row, byte), quad = quad_of(row, byte); k_step % 4 == 0) {
                lows[reg] = word_at(LOWS_OFFSET, low_word(half, quarter, quad));
                if (HIGH)
                    highs[reg] = word_at(HIGHS_OFFSET, high_word(half, quad)) >> high_shift(half, quarter) &
                                 0x01010101 * ((1 << HIGH) - 1);
            }
            uint32_t magnitudes =
                codebook[join_bytes(lows[reg], highs[reg], k_step % 4) * (ENTRY / 4) + byte % ENTRY / 4];
            // Negates four bytes at once. No magnitude is zero, so each byte borrows exactly one from the next.
            uint32_t negated = 0x01010100 - magnitudes;
            uint32_t negative = spread_bit(signs[reg], k_step);
            levels[reg] = (negated & negative) | (magnitudes & ~negative);
        }
        return levels;
    }

    template <class Block>
    static DEVICE void pack(uint8_t* tile, Block block) {
        pack_plane<false>(tile, 1, 0,
                          [&](int row, int k) { return block(row, k) ? Format::is_negative(block(row, k), k) : 0; });
        if (lane_index() >= QUADS) return;
        int quad = lane_index();
        uint32_t high_words[2] = {};
        UNROLL for (int half = 0; half < 2; half++)
            for (int i = 0; i < 16; i++) {
                int quarter = i / 4;
                int k_step = 4 * half + i % 4;
                int row = quarter % 2 * 8 + quad * ENTRY / 16;
                int byte = quarter / 2 * 16 + quad * ENTRY % 16;
                int index = block(row, 0) ? Format::index(block(row, 0), (32 * k_step + byte) / ENTRY) : 0;
                tile[LOWS_OFFSET + 4 * low_word(half, quarter, quad) + k_step % 4] = uint8_t(index);
                high_words[half * HIGH / 2] |= index >> 8 << (k_step % 4 * 8 + high_shift(half, quarter));
            }
        UNROLL for (int half = 2 - HIGH; half < 2; half++)
            reinterpret_cast<uint32_t*>(tile + HIGHS_OFFSET)[high_word(half, quad)] = high_words[half * HIGH / 2];
    }
};
