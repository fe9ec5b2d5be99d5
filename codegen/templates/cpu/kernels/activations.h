// A GEMM's activations, in the form that one weight format multiplies.
#pragma once
#include "cpu/tiles.h"

// One block of one token, quantized to int8: x = scale * code.
// A super-block has one scale, and any other block has one for each K step.
template <class F, bool = F::FLOAT>
struct Activations {
    static constexpr int WIDTH = F::BLOCK;
    static constexpr bool SUPERBLOCK = WIDTH == 256;
    static constexpr int SCALE_WIDTH = SUPERBLOCK ? WIDTH : K_STEP, SCALES = WIDTH / SCALE_WIDTH;
    static constexpr int GROUPS = PackedBlock<F>::GROUPS;
    static constexpr int ZERO_POINT = PackedBlock<F>::ZERO_POINT;

    int8_t codes[WIDTH];
    // A group's dot product starts from this value, which subtracts ZERO_POINT from every weight.
    int32_t zero_point_offsets[ZERO_POINT ? GROUPS : 0];
    // The sum of each group's codes, which the weights' min multiplies.
    float sums[F::MIN_SIGN ? GROUPS : 0];
    float scales[SCALES];

    LUCE_INLINE float scale(int k_step) const { return scales[SCALES > 1 ? k_step : 0]; }

    LUCE_INLINE void set(const float* x) {
        UNROLL for (int part = 0; part < SCALES; part++) {
            Floats absmax = {};
            for (int i = 0; i < SCALE_WIDTH; i += LANES)
                absmax = max(absmax, absolute(load<Floats>(x + part * SCALE_WIDTH + i)));
            scales[part] = max_of(absmax) / 127;
        }
        NO_UNROLL for (int group = 0; group < GROUPS; group++) {
            float step_scale = scale(group * F::GROUP / K_STEP), divisor = step_scale > 0 ? step_scale : 1;
            Ints sum = {};
            UNROLL for (int i = 0; i < F::GROUP; i += LANES) {
                Ints rounded = round_to_int(load<Floats>(x + group * F::GROUP + i) / divisor);
                store(codes + group * F::GROUP + i, narrow(rounded));
                sum += rounded;
            }
            if constexpr (ZERO_POINT != 0) zero_point_offsets[group] = -ZERO_POINT * sum_of(sum);
            if constexpr (F::MIN_SIGN != 0) sums[group] = sum_of(sum);
        }
        if constexpr (F::INDEXED) permute();
    }

    // Puts the codes in the order in which indexed weights are unpacked. Neighbours move together.
    LUCE_INLINE void permute() {
        NO_UNROLL for (int8_t* step = codes; step < codes + WIDTH; step += K_STEP) {
            uint16_t pairs[K_STEP / 2];
            memcpy(pairs, step, sizeof pairs);
            UNROLL for (int k = 0; k < K_STEP; k += 2) store(step + IndexedLayout<F>::position(k), pairs[k / 2]);
        }
    }
};

// Floating-point weights take fp32 activations, in blocks of as many K values as the weights keep in registers.
template <class F>
struct Activations<F, true> {
    static constexpr int WIDTH = 8;

    float values[WIDTH];

    LUCE_INLINE void set(const float* x) { memcpy(values, x, sizeof values); }
};
