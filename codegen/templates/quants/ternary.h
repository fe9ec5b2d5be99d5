// The IQ1 types. Each eight weights are one of 2048 codebook entries, whose values are -1, 0 or 1, plus a delta of
// 1/8 or -1/8. In eighths, the levels are -7, 1 and 9, or with the negative delta -9, -1 and 7.
// Each group has three bits n, which stand for the group scale 2n + 1. Type defines:
//
//   index(block, entry)            an index of 11 bits into codebook()
//   has_negative_delta(block, entry)
//
// Every back end keeps the indices, and so the file's size. It stores an index's low byte, and HIGH_BITS more.
// Those are the top three bits of the index, and then the delta's sign if each entry has its own.
// Otherwise the sign belongs to a group, and header_delta(header, group) reads it from the header.
//
// A codebook entry is one word. Byte i holds value i plus 1 in its low nibble, and value i + 4 plus 1 in its high one.
#pragma once
#include "quants/format.h"

template <class Type, int GROUP_SIZE>
struct Ternary : Quantized {
    static constexpr bool TERNARY = true, TABLE = true, CUSTOM_HEADER = true;
    static constexpr int BLOCK = 256, GROUP = GROUP_SIZE, BITS = 3, CODEBOOK_ENTRIES = 2048;
    static constexpr float SCALE_FACTOR = 0.125f;

    static LUCE_INLINE int high_bits(const uint8_t* block, int entry) {
        return Type::index(block, entry) >> 8 | (Type::HIGH_BITS > 3 && Type::has_negative_delta(block, entry)) << 3;
    }

    // Returns the levels plus 9 of half an entry, as four bytes. Word is a 32-bit integer, or a vector of them.
    template <class Word>
    static LUCE_INLINE Word offset_levels(Word entry, int half, Word negative_delta) {
        return ((entry >> 4 * half & 0x03030303u) << 3) + (0x02020202u & (negative_delta - 1));
    }

    // A weight's code in format.h's sense is its delta's sign, above its value plus 1.
    static LUCE_INLINE int code(const uint8_t* block, int k) {
        int value = Type::codebook()[Type::index(block, k / 8)] >> (k % 4 * 8 + k % 8 / 4 * 4) & 3;
        return value | Type::has_negative_delta(block, k / 8) << 2;
    }
    static LUCE_INLINE constexpr uint32_t levels(int quad) { return quad == 0 ? 0x0901f9 : 0x07fff7; }

    // Turns four bytes, with n in the low bits of each, into group scales.
    static LUCE_INLINE uint32_t odd_scales(uint32_t bytes) { return (bytes << 1 & 0x0e0e0e0e) | 0x01010101; }
    static LUCE_INLINE int uint16_at(const uint8_t* bytes, int i) { return bytes[2 * i] | bytes[2 * i + 1] << 8; }
};
