// The vector path for x86 with AVX2, FMA and F16C.
#pragma once
#include <immintrin.h>

#include "cpu/vector/types.h"

constexpr bool UNSIGNED_WEIGHTS = false;

LUCE_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
LUCE_INLINE Floats from_fp16(Uint16s bits) { return _mm256_cvtph_ps(__m128i(bits)); }
LUCE_INLINE Uint16s to_fp16(Floats x) { return Uint16s(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
LUCE_INLINE Words widen(Uint16s bits) { return Words(_mm256_cvtepu16_epi32(__m128i(bits))); }

LUCE_INLINE Int8s narrow(Ints x) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
    return Int8s(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

LUCE_INLINE Words lookup_bytes(Vector<uint32_t, 4> table, Words codes) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(codes)));
}

LUCE_INLINE Words gather(const uint32_t* table, Words indices) {
    return Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(indices), 4));
}

#include "cpu/vector/gathered_table.h"

template <int ENTRIES>
struct ShortTable : GatheredTable<ENTRIES> {};

// A small table takes byte shuffles, since AMD's gathers are slow. A shuffle covers a row of 16 entries, and gives zero
// for a negative index. So with each row stored as its XOR with the row before, the rows up to an index sum to its entry.
template <>
struct ShortTable<256> {
    // [low or high byte][entries below or from 128][row][column]
    alignas(16) uint8_t rows[2][2][8][16];

    void set(int index, uint16_t entry) {
        for (int byte = 0; byte < 2; byte++) {
            auto& half = rows[byte][index / 128];
            uint8_t difference = entry >> 8 * byte;
            for (int row = 0; row < index / 16 % 8; row++) difference ^= half[row][index % 16];
            half[index / 16 % 8][index % 16] = difference;
        }
    }

    LUCE_INLINE void lookup(Words (&indices)[2]) const {
        const __m256i bytes = _mm256_packus_epi16(__m256i(indices[0]), __m256i(indices[1]));
        __m256i column = bytes & _mm256_set1_epi8(127), sums[2][2] = {};
        UNROLL for (int row = 0; row < 8; row++) {
            UNROLL for (int i = 0; i < 4; i++) {
                const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(rows[i / 2][i % 2][row]));
                sums[i / 2][i % 2] ^= _mm256_shuffle_epi8(table, column);
                asm("" : "+x"(sums[i / 2][i % 2]));  // GCC would otherwise do all the shuffles first, and spill them
            }
            column = _mm256_sub_epi8(column, _mm256_set1_epi8(16));
        }
        const __m256i low = _mm256_blendv_epi8(sums[0][0], sums[0][1], bytes);
        const __m256i high = _mm256_blendv_epi8(sums[1][0], sums[1][1], bytes);
        indices[0] = Words(_mm256_unpacklo_epi8(low, high));
        indices[1] = Words(_mm256_unpackhi_epi8(low, high));
    }
};

using Shorts = Vector<int16_t, 2 * LANES>;

template <int BITS>
LUCE_INLINE Shorts pair_products(Words weights, Words inputs) {
    __m256i w = __m256i(weights), x = __m256i(inputs);
    // maddubs needs one unsigned operand, so the sign of a signed weight moves to the activation.
    return Shorts(BITS < 8 ? _mm256_maddubs_epi16(w, x)
                           : _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)));
}

LUCE_INLINE Ints pair_sums(Shorts pairs) { return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1))); }

#include "cpu/vector/pairs.h"
