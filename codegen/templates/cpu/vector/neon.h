// The vector path for 64-bit Arm with the dot-product extension.
#pragma once
#include <arm_neon.h>

#include "cpu/vector/types.h"

constexpr bool UNSIGNED_WEIGHTS = false;

LUCE_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
LUCE_INLINE Floats from_fp16(Uint16s bits) { return Floats(vcvt_f32_f16(float16x4_t(bits))); }
LUCE_INLINE Uint16s to_fp16(Floats x) { return Uint16s(vcvt_f16_f32(float32x4_t(x))); }
LUCE_INLINE Words widen(Uint16s bits) { return convert<Words>(bits); }
LUCE_INLINE Int8s narrow(Ints x) { return convert<Int8s>(x); }
LUCE_INLINE Words lookup_bytes(Vector<uint32_t, 4> table, Words codes) {
    return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
}

LUCE_INLINE Words gather(const uint32_t* table, Words indices) {
    UNROLL for (int lane = 0; lane < LANES; lane++) indices[lane] = table[indices[lane]];
    return indices;
}

#include "cpu/vector/gathered_table.h"

template <int ENTRIES>
struct ShortTable : GatheredTable<ENTRIES> {};

template <int BITS, int QUADS>
struct Dot {
    Ints sum;

    LUCE_INLINE void add(Words weights, const int8_t* inputs, int quad) {
        int32x4_t s = int32x4_t(sum);
        int8x16_t w = int8x16_t(weights), x = vld1q_s8(inputs + quad / 4 * 16);
        sum = Ints(quad % 4 == 0   ? vdotq_laneq_s32(s, w, x, 0)
                   : quad % 4 == 1 ? vdotq_laneq_s32(s, w, x, 1)
                   : quad % 4 == 2 ? vdotq_laneq_s32(s, w, x, 2)
                                   : vdotq_laneq_s32(s, w, x, 3));
    }
};
