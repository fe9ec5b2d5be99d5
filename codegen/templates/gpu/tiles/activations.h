// A GEMM's activations. The op that produces them also quantizes them, so quantization needs no kernel of its own.
//
// The encodings are symmetric int8 with one scale for each block, like llama.cpp's Q8_K and Q8_1, or plain fp16.
// A weight type uses the encoding whose block size equals its own.
//
// Layout: [K tile][MAX_TOKENS][STRIDE] bytes, so a thread block's share of one K tile is a contiguous copy.
// One token's K tile is 256 bytes of values. In the int8 encodings, the sum of each 16 values follows in fp16, for the
// weights' mins, and then come the fp32 scales. Each STRIDE is an odd multiple of 16, which avoids bank conflicts.
#pragma once
#include <type_traits>

#include "gpu/tiles/tiled_int8.h"

// Elementwise ops work on segments of 256 values: one warp, with eight values in each lane.
constexpr int SEGMENT = 256, K_TILE_BYTES = 256, SUMS_OFFSET = 256, SCALES_OFFSET = 288;
using Float8 = Pack<float, 8>;

struct Q256 {
    static constexpr int STRIDE = 304, BLOCK_SIZE = 256;
};

// In this encoding the sums are already multiplied by their scales.
struct Q32 {
    static constexpr int STRIDE = 336, BLOCK_SIZE = 32;
};

struct Fp16 {
    static constexpr int STRIDE = 272;
};

template <class Encoding>
LUCE_INLINE constexpr int activation_offset(int k_tile, int token) {
    return (k_tile * MAX_TOKENS + token) * Encoding::STRIDE;
}

// One lane's share of a quantized segment. The whole warp must construct it.
template <class Encoding>
struct Int8Segment {
    static constexpr int LANES = Encoding::BLOCK_SIZE / 8;
    Pack<uint32_t, 2> codes = {};
    uint16_t sum_of_16;
    float scale;

    DEVICE explicit Int8Segment(const Float8& values) {
        float absmax = 1e-30f;
        UNROLL for (int i = 0; i < 8; i++) absmax = fmaxf(absmax, fabsf(values[i]));
        absmax = warp_max<LANES>(absmax);
        scale = absmax * (1.f / 127);
        float inverse = __fdividef(127.f, absmax);
        int sum = 0;
        UNROLL for (int i = 0; i < 8; i++) {
            int quantized = __float2int_rn(values[i] * inverse);
            sum += quantized;
            codes[i / 4] |= uint32_t(quantized & 255) << i % 4 * 8;
        }
        float total = float(warp_sum<2>(sum));
        sum_of_16 = to_fp16(LANES == 32 ? total : clamp_to_fp16(total * scale));
    }

    DEVICE void store(uint8_t* k_tile) const {
        const int lane = lane_index();
        codes.store(k_tile + 8 * lane);
        if (lane % 2 == 0) reinterpret_cast<uint16_t*>(k_tile + SUMS_OFFSET)[lane / 2] = sum_of_16;
        if (lane % LANES == 0) reinterpret_cast<float*>(k_tile + SCALES_OFFSET)[lane / LANES] = scale;
    }

    DEVICE void store(const TiledActivations& tiled, int token, int segment) const {
        const int lane = lane_index();
        codes.store(tiled.codes(segment, token, 8 * lane));
        if (lane % 2 == 0) *reinterpret_cast<uint16_t*>(tiled.sums(segment, token, lane)) = sum_of_16;
        if (lane == 0) *tiled.scales(segment, token) = scale;
    }
};

// In fp16 a segment is two K tiles, which lie `stride` apart.
DEVICE void store_fp16_segment(uint8_t* k_tile, int stride, const Float8& values) {
    Pack<uint32_t, 4> words;
    UNROLL for (int i = 0; i < 4; i++)
        words[i] = pack_fp16x2(clamp_to_fp16(values[2 * i]), clamp_to_fp16(values[2 * i + 1]));
    words.store(k_tile + lane_index() / 16 * stride + lane_index() % 16 * 16);
}

// One tensor, in each encoding that its consumers need. The other pointers are null.
struct Activations {
    uint8_t *q256, *q32, *fp16;
    // The Q256 encoding once more, for the GEMMs that read it with TMA or as whole blocks.
    TiledActivations tiled;

    template <class Encoding>
    DEVICE const uint8_t* of() const {
        return std::is_same_v<Encoding, Q256> ? q256 : std::is_same_v<Encoding, Q32> ? q32 : fp16;
    }

    // Quantizes and stores one segment. The whole warp must call it.
    DEVICE void store(const Pass& pass, int token, int segment, const Float8& values) const {
        if (q256) {
            const Int8Segment<Q256> quantized(values);
            quantized.store(q256 + activation_offset<Q256>(segment, token));
            if (pass.bound.tokens >= MIN_TILED_TOKENS && tiled.base) quantized.store(tiled, token, segment);
        }
        if (q32) Int8Segment<Q32>(values).store(q32 + activation_offset<Q32>(segment, token));
        constexpr int K_TILE_STRIDE = activation_offset<Fp16>(1, 0);
        if (fp16) store_fp16_segment(fp16 + activation_offset<Fp16>(2 * segment, token), K_TILE_STRIDE, values);
    }
};

// One token's activations for a block's whole split of K, which a fused prologue writes to shared memory.
// They are [K tile][STRIDE] from OFFSET on, and the producer has the bytes before that.
template <class Encoding, int SEGMENTS, int PRODUCER_BYTES>
struct ResidentActivations {
    static constexpr int MAX_SEGMENTS = SEGMENTS, OFFSET = PRODUCER_BYTES;
    static constexpr int SEGMENT_TILES = std::is_same_v<Encoding, Fp16> ? 2 : 1;
    int first_segment, end_segment, first_k_tile;

    DEVICE ResidentActivations(int first_k_tile, int k_tiles)
        : first_segment(first_k_tile / SEGMENT_TILES),
          end_segment(ceil_div(first_k_tile + k_tiles, SEGMENT_TILES)),
          first_k_tile(first_k_tile) {}

    DEVICE void store(int segment, const Float8& values) const {
        uint8_t* k_tile = shared_memory() + OFFSET + (segment - first_segment) * SEGMENT_TILES * Encoding::STRIDE;
        if constexpr (SEGMENT_TILES == 2) store_fp16_segment(k_tile, Encoding::STRIDE, values);
        else Int8Segment<Encoding>(values).store(k_tile);
    }

    // Returns the block's nth K tile.
    DEVICE const uint8_t* k_tile(int nth) const {
        return shared_memory() + OFFSET + (first_k_tile % SEGMENT_TILES + nth) * Encoding::STRIDE;
    }
};
