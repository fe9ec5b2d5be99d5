// The vector path for any little-endian processor. It uses only the compiler's vector extensions.
#pragma once
#include "cpu/vector/types.h"

constexpr bool UNSIGNED_WEIGHTS = false;

LUCE_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
LUCE_INLINE Words widen(Uint16s fp16) { return convert<Words>(fp16); }
LUCE_INLINE Int8s narrow(Ints x) { return convert<Int8s>(x); }

LUCE_INLINE Floats from_fp16(Uint16s fp16) {
    Ints bits = convert<Ints>(fp16), rest = bits & 0x7fff;
    Ints normal = (rest << 13) + (112 << 23);
    Ints subnormal = Ints(convert<Floats>(rest) * 0x1p-24f);
    Ints magnitude = rest < 0x400 ? subnormal : rest < 0x7c00 ? normal : normal | 0x7f800000;
    return Floats(Words(magnitude) | Words(bits & 0x8000) << 16);
}

LUCE_INLINE Uint16s to_fp16(Floats x) {
    Words rest = Words(x) & 0x7fffffff;
    Words normal = (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    Words subnormal = Words(Floats(rest) + 0.5f) & 0x7ff;  // the ULP of this sum is that of an fp16 subnormal
    return convert<Uint16s>((rest < (113u << 23) ? subnormal : normal) | (Words(x) >> 16 & 0x8000));
}

LUCE_INLINE Words lookup_bytes(Vector<uint32_t, 4> table, Words codes) {
    auto levels = Vector<uint8_t, 16>(table);
    auto bytes = Vector<uint8_t, 4 * LANES>(codes);
    for (int i = 0; i < 4 * LANES; i++) bytes[i] = levels[bytes[i]];
    return Words(bytes);
}

LUCE_INLINE Words gather(const uint32_t* table, Words indices) {
    UNROLL for (int lane = 0; lane < LANES; lane++) indices[lane] = table[indices[lane]];
    return indices;
}

#include "cpu/vector/gathered_table.h"

template <int ENTRIES>
struct ShortTable : GatheredTable<ENTRIES> {};

using Shorts = Vector<int16_t, 2 * LANES>;

template <int BITS>
LUCE_INLINE Shorts pair_products(Words weights, Words inputs) {
    return (Shorts(weights << 8) >> 8) * (Shorts(inputs << 8) >> 8) + (Shorts(weights) >> 8) * (Shorts(inputs) >> 8);
}

LUCE_INLINE Ints pair_sums(Shorts pairs) { return (Ints(Words(pairs) << 16) >> 16) + (Ints(pairs) >> 16); }

#include "cpu/vector/pairs.h"
