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

template <int BITS, int QUADS>
struct Dot {
    Ints sum;

    LUCE_INLINE void add(Words weights, const int8_t* inputs, int quad) {
        sum =
            Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(splat(load<int32_t>(inputs + 4 * quad)))));
    }
};
