#pragma once
#include "quants/format.h"

// an E4M3 scale for each 16 weights (4 bytes) | for each 16 weights, their nibbles (8)
// The tensor's own scale is a tensor apart, which a GEMM's epilogue applies.
struct NVFP4 : E2M1 {
    static constexpr bool CUSTOM_HEADER = true, E4M3_SCALES = true;
    static constexpr int BLOCK = 64, BYTES = 36, GROUP = 16, HEADER_BYTES = 4;
    // The levels are twice E2M1's values, and e4m3_as_fp16() divides by 256.
    static constexpr float SCALE_FACTOR = 128;

    // As in ggml, the sign is ignored, and NaN counts as zero.
    static LUCE_INLINE uint8_t header_byte(const uint8_t* block, int i) {
        return block[i] == 0x7f ? 0 : block[i] & 0x7f;
    }
    static LUCE_INLINE int code(const uint8_t* block, int k) {
        return block[4 + k / 16 * 8 + k % 8] >> k % 16 / 8 * 4 & 15;
    }
};
