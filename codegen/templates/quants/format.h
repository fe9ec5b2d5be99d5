// The description of a GGUF weight type. The back ends repack and multiply a type from this alone, never by its name.
//
// A block of BLOCK weights takes BYTES bytes. It has a code of BITS bits for each weight, and a header of HEADER_BYTES
// at HEADER_OFFSET, which holds its scales. A type whose scales are laid out otherwise sets CUSTOM_HEADER, and its
// header_byte() assembles the header. For a weight in group g of GROUP weights,
//
//     weight = SCALE_FACTOR * scale * scales[g] * level(code) + MIN_SIGN * min * mins[g]
//
//   scale, min       fp16 values at SCALE_OFFSET and MIN_OFFSET in the header; with BF16_SCALE the scale is bf16
//   scales, mins     small integers in a super-block of 256, and 1 in a block of 32. scales() and mins() return
//                    four at a time, as signed bytes
//                    With E4M3_SCALES, a block has no scale, and its header has an fp8 scale for each group instead
//   level(code)      code - ZERO_POINT, or with TABLE, byte `code` of the table that levels() returns four at a time
#pragma once
#include "common/portable.h"

struct Quantized {
    static constexpr bool FLOAT = false, TABLE = false, CODEBOOK = false, CUSTOM_HEADER = false, BF16_SCALE = false;
    static constexpr bool TERNARY = false, E4M3_SCALES = false, INDEXED = false;
    static constexpr float SCALE_FACTOR = 1;
    static constexpr int GROUP = 32, ZERO_POINT = 0, HEADER_OFFSET = 0, SCALE_OFFSET = 0, MIN_OFFSET = 2, MIN_SIGN = 0;
};

// An unquantized type of BYTES bytes, which value() converts to fp32.
struct Floating {
    static constexpr bool FLOAT = true, CODEBOOK = false, TERNARY = false, E4M3_SCALES = false;
    static constexpr int BLOCK = 1;
};

LUCE_INLINE float fp16_bits_to_float(uint16_t bits) {
    uint32_t sign = uint32_t(bits & 0x8000) << 16;
    uint32_t exponent_mantissa = uint32_t(bits & 0x7fff) << 13;
    float magnitude = exponent_mantissa >= 0x0f800000 ? bits_as<float>(exponent_mantissa | 0x7f800000)
                                                      : bits_as<float>(exponent_mantissa) * 0x1p112f;
    return bits_as<float>(bits_as<uint32_t>(magnitude) | sign);
}

// Returns the bits of an fp16 that is 1/256 of the E4M3 number in this byte of `word`, which may be a vector.
template <class Word>
LUCE_INLINE Word e4m3_as_fp16(Word word, int byte) {
    return (word >> 8 * byte & 255) << 7;
}

// Reads code k of 32 from 16 bytes. The first 16 codes are the low nibbles.
LUCE_INLINE int nibble_of_32(const uint8_t* bytes, int k) { return bytes[k % 16] >> k / 16 * 4 & 15; }

LUCE_INLINE int bit_of(const uint8_t* bytes, int k) { return bytes[k / 8] >> k % 8 & 1; }

// Reads code k of 256 from 64 bytes. Each 32 bytes hold 128 codes, with 32 in each pair of bit positions.
LUCE_INLINE int two_bits_of_256(const uint8_t* bytes, int k) {
    return bytes[k / 128 * 32 + k % 32] >> k / 32 % 4 * 2 & 3;
}

// Subtracts 32 from each of four 6-bit values, with no borrow between the bytes.
LUCE_INLINE uint32_t subtract_32(uint32_t bytes) { return (bytes + 0x60606060) ^ 0x80808080; }

// The header of Q4_K and Q5_K: the fp16 scale and min, and then eight 6-bit scales and eight 6-bit mins in three words.
struct SixBitGroups : Quantized {
    static constexpr int BLOCK = 256, HEADER_BYTES = 16, MIN_SIGN = -1;

    static LUCE_INLINE uint32_t scales(const uint32_t* header, int quad) {
        return six_bits(header[1], header[3], quad);
    }
    static LUCE_INLINE uint32_t mins(const uint32_t* header, int quad) {
        return six_bits(header[2], header[3] >> 4, quad);
    }

    static LUCE_INLINE uint32_t six_bits(uint32_t first, uint32_t nibbles, int quad) {
        return quad == 0 ? first & 0x3f3f3f3f : (nibbles & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
    }

    // Reads code k of 256 from 128 bytes.
    // Each 32 bytes hold one group in their low nibbles, and the next in their high.
    static LUCE_INLINE int nibble(const uint8_t* bytes, int k) {
        return bytes[k / 64 * 32 + k % 32] >> k / 32 % 2 * 4 & 15;
    }
};

// The 16 non-uniform levels of the IQ4 types:
// -127 -104 -83 -65, -49 -35 -22 -10, 1 13 25 38, 53 69 89 113.
struct NonLinear4 : Quantized {
    static constexpr bool TABLE = true;
    static constexpr int BITS = 4;

    static LUCE_INLINE constexpr uint32_t levels(int quad) {
        return quad == 0 ? 0xbfad9881 : quad == 1 ? 0xf6eaddcf : quad == 2 ? 0x26190d01 : 0x71594535;
    }
};

// The levels of the FP4 types are twice E2M1's values: 0, 1, 2, 3, 4, 6, 8, 12 and their negatives.
struct E2M1 : Quantized {
    static constexpr bool TABLE = true;
    static constexpr int BITS = 4;

    static LUCE_INLINE constexpr uint32_t levels(int quad) {
        return quad == 0 ? 0x03020100 : quad == 1 ? 0x0c080604 : quad == 2 ? 0xfdfeff00 : 0xf4f8fafc;
    }
};

template <class F>
LUCE_INLINE uint8_t header_byte(const uint8_t* block, int i) {
    if constexpr (F::CUSTOM_HEADER) return F::header_byte(block, i);
    else return block[F::HEADER_OFFSET + i];
}

// Dequantizes one weight of a matrix in its GGUF layout. This is slow, and is meant for table lookups of a few rows.
template <class F>
LUCE_INLINE float dequantize_raw(const uint8_t* matrix, size_t index) {
    const uint8_t* block = matrix + index / F::BLOCK * F::BYTES;
    if constexpr (F::FLOAT) {
        return F::value(block);
    } else {
        uint32_t header[ceil_div(F::HEADER_BYTES, 4)] = {};
        for (int i = 0; i < F::HEADER_BYTES; i++) header[i / 4] |= uint32_t(header_byte<F>(block, i)) << i % 4 * 8;
        auto fp16_at = [&](int at) { return fp16_bits_to_float(uint16_t(header[at / 4] >> at % 4 * 8)); };
        auto byte_of = [](uint32_t word, int i) { return int8_t(word >> i % 4 * 8); };
        int k = index % F::BLOCK;
        int code = F::code(block, k);
        int level = code - F::ZERO_POINT;
        if constexpr (F::TABLE) level = byte_of(F::levels(code / 4), code);
        float scale = F::BF16_SCALE ? bits_as<float>(header[0] << 16) : fp16_at(F::SCALE_OFFSET);
        if constexpr (F::E4M3_SCALES) scale = fp16_bits_to_float(uint16_t(e4m3_as_fp16(header[0], k / F::GROUP)));
        float scaled = F::SCALE_FACTOR * scale * level, offset = 0;
        if constexpr (F::MIN_SIGN != 0) offset = F::MIN_SIGN * fp16_at(F::MIN_OFFSET);
        if constexpr (F::BLOCK == 256) {
            int group = k / F::GROUP;
            scaled *= byte_of(F::scales(header, group / 4), group);
            if constexpr (F::MIN_SIGN != 0) offset *= byte_of(F::mins(header, group / 4), group);
        }
        return scaled + offset;
    }
}

// Converts a whole tensor to floats on the host. A GPU build keeps its codebooks on the device, so those types cannot.
template <class F>
void dequantize_tensor(const uint8_t* data, size_t count, float* out) {
    if constexpr (!F::CODEBOOK && !F::TERNARY)
        for (size_t i = 0; i < count; i++) out[i] = dequantize_raw<F>(data, i);
}
