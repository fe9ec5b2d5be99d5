// The vector path for x86 with AVX-512 and VNNI.
#pragma once
#include <immintrin.h>

#include "cpu/vector/types.h"

constexpr bool UNSIGNED_WEIGHTS = true;

LUCE_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
LUCE_INLINE Floats from_fp16(Uint16s bits) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits)); }
LUCE_INLINE Words widen(Uint16s bits) { return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits))); }
LUCE_INLINE Int8s narrow(Ints x) { return Int8s(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x))); }
LUCE_INLINE Uint16s to_fp16(Floats x) { return Uint16s(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT)); }

LUCE_INLINE Words lookup_bytes(Vector<uint32_t, 4> table, Words codes) {
    return Words(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, __m128i(table)), __m512i(codes)));
}

LUCE_INLINE Words gather(const uint32_t* table, Words indices) {
    return Words(_mm512_mask_i32gather_epi32(__m512i{}, 0xffff, __m512i(indices), table, 4));
}

// One permute covers 64 entries, and the index's further bits select among the results.
template <int ENTRIES>
struct ShortTable {
    alignas(64) uint16_t entries[ENTRIES];

    void set(int index, uint16_t entry) { entries[index] = entry; }

    LUCE_INLINE void lookup(Words (&indices)[2]) const {
        UNROLL for (Words& each : indices) each = Words(select<ENTRIES>(entries, __m512i(each)));
    }

    template <int COUNT>
    static LUCE_INLINE __m512i select(const uint16_t* first, __m512i indices) {
        if constexpr (COUNT == 64)
            return _mm512_permutex2var_epi16(load<__m512i>(first), indices, load<__m512i>(first + 32));
        else
            return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(COUNT / 2)),
                                           select<COUNT / 2>(first, indices),
                                           select<COUNT / 2>(first + COUNT / 2, indices));
    }
};

template <int BITS, int QUADS>
struct Dot {
    Ints sum;

    LUCE_INLINE void add(Words weights, const int8_t* inputs, int quad) {
        sum =
            Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(splat(load<int32_t>(inputs + 4 * quad)))));
    }
};
