// Reads and rotates rows of DeepSeek V4's caches (kv/rows.h) in chunks of eight values, which are one lane's share.
#pragma once
#include "gpu/rotary.h"
#include "kv/rows.h"

using Fp16Chunk = Pack<uint32_t, 4>;

// Returns the chunk that starts at value `first`. A code's bits become the low exponent bits and the high mantissa bits
// of an fp16, which is then a power of two too small, for subnormal codes as for normal ones.
template <class Rows>
DEVICE Fp16Chunk load_chunk(const uint8_t* row, int first) {
    using Row = kv::Row<Rows>;
    if (Row::CODED == 0 || (Rows::FP16_CHANNELS > 0 && first >= Row::CODED))
        return Fp16Chunk::load(row + 2 * (first - Row::CODED));
    constexpr int BITS = Rows::BITS, MASK = (1 << BITS) - 1, MISSING_EXPONENT_BITS = BITS == 8 ? 1 : 3;
    constexpr uint32_t SIGNS = 0x80008000, REBIAS = BITS == 8 ? 0x5c005c00 : 0x74007400;  // 2^8 and 2^14
    const auto codes = Pack<uint32_t, BITS / 4>::load(row + Row::CODES_OFFSET + first * BITS / 8);
    const float scale = Row::scale_of(row[Row::SCALES_OFFSET + first / Rows::BLOCK]);
    const uint32_t scales = pack_fp16x2(scale, scale);
    Fp16Chunk chunk;
    UNROLL for (int i = 0; i < 4; i++) {
        const uint32_t pair = codes[i * BITS / 16] >> 2 * i * BITS % 32;
        const uint32_t aligned = (pair & MASK) << (16 - BITS) | (pair >> BITS & MASK) << (32 - BITS);
        const uint32_t bits = (aligned & SIGNS) | (aligned & ~SIGNS) >> MISSING_EXPONENT_BITS;
        chunk[i] = mul_fp16x2(mul_fp16x2(bits, REBIAS), scales);
    }
    return chunk;
}

// RoPE on the last channels of a head of DIM values, for the chunk that starts at `first`.
template <class Rotary, int DIM>
struct ChunkRotation {
    Rotation pairs[4];

    DEVICE void set(int first, int position) {
        using Embedding = RotaryEmbedding<Rotary>;
        const int first_pair = (first - (DIM - Rotary::DIMS)) / 2;
        UNROLL for (int i = 0; i < 4; i++) pairs[i] = {1.f, 0.f};
        if (first_pair < 0) return;
        UNROLL for (int i = 0; i < 4; i++)
            pairs[i] = Embedding::rotation(position, Embedding::frequency(first_pair + i, nullptr));
    }

    // The FMAs are explicit, so that every kernel that this is fused into rounds alike.
    DEVICE void apply(Pack<float, 8>& values) const {
        UNROLL for (int i = 0; i < 4; i++) {
            const float a = values[2 * i], b = values[2 * i + 1];
            values[2 * i] = fmaf(a, pairs[i].cosine, -b * pairs[i].sine);
            values[2 * i + 1] = fmaf(a, pairs[i].sine, b * pairs[i].cosine);
        }
    }
};
