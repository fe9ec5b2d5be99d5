// The SIMD layer. A vector path, which is one of the files in vector/, defines all that depends on the instruction set:
//
//   mul_add              a * b + c. Nothing else is fused, so rounding never depends on the optimizer.
//   from_fp16, to_fp16   conversions; to_fp16 rounds to nearest even, and needs a value within fp16's range
//   widen, narrow        16-bit lanes to 32 bits; 32-bit lanes to 8 bits, for values within int8's range
//   lookup_bytes         replaces each byte, from 0 to 15, by that byte of a table
//   gather               replaces each lane by that word of a table
//   ShortTable<ENTRIES>  a table of 16-bit entries, which set() fills in ascending order. Its lookup() replaces each
//                        half of the lanes of two vectors by that entry
//   Dot<BITS, QUADS>     the exact dot product of QUADS quads of weights with int8 activations that all lanes share.
//                        The weights are signed only if BITS is 8 and UNSIGNED_WEIGHTS is false.
//
// This file builds everything else from those.
#pragma once
#include "settings.h"
#include VECTOR_PATH

LUCE_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
LUCE_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
LUCE_INLINE Floats absolute(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// Prefetches into L2, because L1 allows too few outstanding misses to saturate the memory bus.
template <int BYTES>
LUCE_INLINE void prefetch(const void* at) {
    UNROLL for (int line = 0; line < BYTES; line += 64) __builtin_prefetch(static_cast<const char*>(at) + line, 0, 2);
}

// A horizontal reduction, which folds the upper half of the lanes onto the lower half until one lane is left.
template <class Lane, int COUNT = LANES, class Fold>
LUCE_INLINE Lane reduce(Vector<Lane, COUNT> lanes, Fold fold) {
    if constexpr (COUNT == 4) {
        lanes = fold(lanes, Vector<Lane, 4>{lanes[2], lanes[3], lanes[2], lanes[3]});
        return fold(lanes, Vector<Lane, 4>{lanes[1], lanes[1], lanes[1], lanes[1]})[0];
    } else {
        Vector<Lane, COUNT / 2> halves[2];
        memcpy(halves, &lanes, sizeof lanes);
        return reduce<Lane, COUNT / 2>(fold(halves[0], halves[1]), fold);
    }
}

LUCE_INLINE float sum_of(Floats x) {
    return reduce<float>(x, [](auto a, auto b) { return a + b; });
}
LUCE_INLINE int sum_of(Ints x) {
    return reduce<int32_t>(x, [](auto a, auto b) { return a + b; });
}
LUCE_INLINE float max_of(Floats x) {
    return reduce<float>(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Adding this to a small number leaves the nearest integer in the low bits of the sum. Ties round to even.
constexpr float ROUNDER = 0x1.8p23f;

LUCE_INLINE Ints round_to_int(Floats x) { return Ints(Words(x + ROUNDER) - Words(splat(ROUNDER))); }

// Returns e^x within 3e-7. Below -64 it returns 0, which keeps slow subnormals out of later multiplications.
LUCE_INLINE Floats exp(Floats x) {
    Floats bounded = min(max(x, splat(-64.f)), splat(64.f));
    Floats shifted = mul_add(bounded, splat(1.44269504f), splat(ROUNDER));
    Floats exponent = shifted - ROUNDER;
    Floats remainder = mul_add(exponent, splat(2.12194440e-4f), mul_add(exponent, splat(-0.693359375f), bounded));
    constexpr float TAYLOR[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
    Floats series = splat(1.f / 720);
    UNROLL for (float term : TAYLOR) series = mul_add(series, remainder, splat(term));
    return x < -64.f ? Floats{} : Floats(Words(series) + (Words(shifted) << 23));
}

LUCE_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }
LUCE_INLINE Floats silu(Floats x) { return x / (1.f + exp(-x)); }
LUCE_INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
LUCE_INLINE Floats gelu(Floats x) { return x * sigmoid(x * (x * x * 0.0713548163f + 1.5957691216f)); }

template <int WIDTH>
LUCE_INLINE float sum_of_squares(const float* x) {
    Floats even = {}, odd = {};
    for (int i = 0; i < WIDTH; i += 2 * LANES) {
        Floats a = load<Floats>(x + i), b = load<Floats>(x + i + LANES);
        even = mul_add(a, a, even);
        odd = mul_add(b, b, odd);
    }
    return sum_of(even + odd);
}

// `weight` may be null.
template <int WIDTH>
LUCE_INLINE void rms_norm(const float* x, const float* weight, float eps, float* out) {
    float scale = 1 / sqrtf(sum_of_squares<WIDTH>(x) / WIDTH + eps);
    for (int i = 0; i < WIDTH; i += LANES)
        store(out + i, load<Floats>(x + i) * scale * (weight ? load<Floats>(weight + i) : splat(1.f)));
}
