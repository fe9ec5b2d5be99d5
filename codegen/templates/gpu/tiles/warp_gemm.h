// The warp-level GEMM of one K tile: TILES weight tiles (A) by FRAGMENTS fragments of tokens (B), from shared memory.
//
// Quantized weights are unpacked to int8 in registers, and the scales are applied to the MMAs' int32 results.
// A type's mins contribute min * sum(activations), which one fp16 MMA computes from the activations' stored sums.
// Every FMA on an accumulator is explicit, so that all tile shapes round alike and results are batch invariant.
#pragma once
#include "gpu/tiles/weights.h"

// STRIDE is the distance between two tokens' activations. With 0, every column of the MMAs is the same token.
template <class Format, int TILES, int FRAGMENTS, int BARRIER_ACCUMULATORS, int STRIDE>
struct WarpGemm {
    using Weights = WeightTile<Format>;
    static constexpr int ACC_SIZE = Layout::ACC_SIZE;

    float acc[TILES][FRAGMENTS][ACC_SIZE] = {};

    DEVICE void accumulate(const uint8_t* weights, CodebookView codebook, const uint8_t* activations) {
        Weights tiles[TILES];
        UNROLL for (int t = 0; t < TILES; t++) tiles[t].open(weights + t * Weights::BYTES, codebook);
        if constexpr (Format::FLOAT) accumulate_fp16(tiles, activations);
        else if constexpr (Weights::SUPERBLOCK) accumulate_superblock(tiles, activations);
        else if constexpr (Format::E4M3_SCALES) accumulate_half_steps(tiles, activations);
        else accumulate_blocks(tiles, activations);
    }

private:
    // With many accumulators, loads that the compiler hoists far ahead would make it spill them.
    static DEVICE void limit_load_hoisting() {
        constexpr bool MANY_SCALES = Format::BLOCK < 256 && FRAGMENTS >= 4;
        constexpr int ACCUMULATORS = TILES * FRAGMENTS * ACC_SIZE;
        if constexpr (Format::FLOAT) {
            if constexpr (TILES == 1 && FRAGMENTS >= 8) hard_scheduling_barrier();
        } else if constexpr (ACCUMULATORS >= BARRIER_ACCUMULATORS || (MANY_SCALES && TILES == 1)) {
            hard_scheduling_barrier();
        } else if constexpr (ACCUMULATORS > 8) {
            soft_scheduling_barrier();
        }
    }

    static DEVICE const uint8_t* fragment_start(const uint8_t* activations, int f) {
        return activations + f * Layout::COLUMNS * STRIDE;
    }

    static DEVICE float activation_scale(const uint8_t* activations, int f, int i, int block) {
        return reinterpret_cast<const float*>(fragment_start(activations, f) + Layout::column_of_acc(i) * STRIDE +
                                              SCALES_OFFSET)[block];
    }

    // Calls visit(tile, fragment, k_step, a, b) for each pair of fragments. Each is unpacked or loaded only once.
    template <class Visit>
    static DEVICE void for_each_k_step(Weights (&tiles)[TILES], const uint8_t* activations, Visit visit) {
        UNROLL for (int k_step = 0; k_step < K_STEPS; k_step += 2) {
            if (k_step > 0) limit_load_hoisting();
            FragmentA a[TILES][2];
            UNROLL for (int t = 0; t < TILES; t++)
                UNROLL for (int n = 0; n < 2; n++) a[t][n] = make_fragment_a(tiles[t].unpack(k_step + n));
            UNROLL for (int f = 0; f < FRAGMENTS; f++) {
                // NVFP4 has two MMAs' results in flight for each K step.
                const bool needs_more_barriers = Format::E4M3_SCALES && FRAGMENTS > 4 && f % 2 == 0;
                if ((FRAGMENTS >= 8 && f == FRAGMENTS / 2) || needs_more_barriers) limit_load_hoisting();
                FragmentB b[2];
                load_fragments_b(b, fragment_start(activations, f) + 32 * k_step, STRIDE);
                UNROLL for (int t = 0; t < TILES; t++)
                    UNROLL for (int n = 0; n < 2; n++) visit(t, f, k_step + n, a[t][n], b[n]);
            }
        }
    }

    static DEVICE void accumulate_mins(float (&to)[ACC_SIZE], const FragmentA& mins, const uint8_t* activations,
                                       int f) {
        FragmentB activation_sums[1];
        load_fragments_b(activation_sums, fragment_start(activations, f) + SUMS_OFFSET, STRIDE);
        mma_fp16(to, mins, activation_sums[0]);
    }

    DEVICE void accumulate_fp16(Weights (&tiles)[TILES], const uint8_t* activations) {
        for_each_k_step(tiles, activations,
                        [&](int t, int f, int, const FragmentA& a, const FragmentB& b) { mma_fp16(acc[t][f], a, b); });
    }

    // For super-block types (K-quants and I-quants). Their group scales are integers, so a whole K tile accumulates
    // exactly in int32, and is converted to fp32 once.
    DEVICE void accumulate_superblock(Weights (&tiles)[TILES], const uint8_t* activations) {
        constexpr int GROUPS_PER_STEP = 32 / Format::GROUP;
        int int_acc[TILES][FRAGMENTS][ACC_SIZE] = {};
        for_each_k_step(tiles, activations, [&](int t, int f, int k_step, const FragmentA& a, const FragmentB& b) {
            UNROLL for (int half = 0; half < GROUPS_PER_STEP; half++) {
                int dots[ACC_SIZE] = {};
                if constexpr (GROUPS_PER_STEP == 1) mma_int8(dots, a, b);
                else mma_int8_k16(dots, a, b, half);
                UNROLL for (int i = 0; i < ACC_SIZE; i++)
                    int_acc[t][f][i] += multiply_24bit(
                        dots[i], tiles[t].group_scale(Layout::lane_row_of_acc(i), k_step * GROUPS_PER_STEP + half));
            }
        });
        limit_load_hoisting();
        UNROLL for (int t = 0; t < TILES; t++) {
            [[maybe_unused]] FragmentA mins;
            if constexpr (Format::MIN_SIGN != 0) mins = make_fragment_a(tiles[t].min_fragment());
            UNROLL for (int f = 0; f < FRAGMENTS; f++) {
                [[maybe_unused]] float offsets[ACC_SIZE] = {};
                if constexpr (Format::MIN_SIGN != 0) accumulate_mins(offsets, mins, activations, f);
                UNROLL for (int i = 0; i < ACC_SIZE; i++) {
                    float tile_sum = tiles[t].scale_level_sum(Layout::lane_row_of_acc(i), int_acc[t][f][i]);
                    if constexpr (Format::MIN_SIGN != 0)
                        tile_sum = fmaf(tiles[t].min(Layout::lane_row_of_acc(i)), offsets[i], tile_sum);
                    acc[t][f][i] = fmaf(activation_scale(activations, f, i, 0), tile_sum, acc[t][f][i]);
                }
            }
        }
    }

    // For NVFP4, which has a floating-point scale for each half of a K step.
    DEVICE void accumulate_half_steps(Weights (&tiles)[TILES], const uint8_t* activations) {
        for_each_k_step(tiles, activations, [&](int t, int f, int k_step, const FragmentA& a, const FragmentB& b) {
            float step_sums[ACC_SIZE] = {};
            UNROLL for (int half = 0; half < 2; half++) {
                int dots[ACC_SIZE];
                UNROLL for (int i = 0; i < ACC_SIZE; i++) dots[i] = MAGIC_BIAS_BITS;
                mma_int8_k16(dots, a, b, half);
                UNROLL for (int i = 0; i < ACC_SIZE; i++) {
                    float scale = tiles[t].scale(Layout::lane_row_of_acc(i), 2 * k_step + half);
                    step_sums[i] = fmaf(bits_as<float>(dots[i]) - MAGIC_BIAS, scale, step_sums[i]);
                }
            }
            UNROLL for (int i = 0; i < ACC_SIZE; i++)
                acc[t][f][i] = fmaf(step_sums[i], activation_scale(activations, f, i, k_step), acc[t][f][i]);
        });
    }

    // For types with blocks of 32, which need a floating-point scale after every MMA.
    DEVICE void accumulate_blocks(Weights (&tiles)[TILES], const uint8_t* activations) {
        for_each_k_step(tiles, activations, [&](int t, int f, int k_step, const FragmentA& a, const FragmentB& b) {
            int dots[ACC_SIZE];
            UNROLL for (int i = 0; i < ACC_SIZE; i++) dots[i] = MAGIC_BIAS_BITS;
            mma_int8(dots, a, b);
            UNROLL for (int i = 0; i < ACC_SIZE; i++) {
                float scale =
                    tiles[t].scale(Layout::lane_row_of_acc(i), k_step) * activation_scale(activations, f, i, k_step);
                acc[t][f][i] = fmaf(bits_as<float>(dots[i]) - MAGIC_BIAS, scale, acc[t][f][i]);
            }
        });
        if constexpr (Format::MIN_SIGN != 0) {
            static_assert(Format::MIN_SIGN == 1);
            UNROLL for (int t = 0; t < TILES; t++) {
                FragmentA mins = make_fragment_a(tiles[t].min_fragment());
                UNROLL for (int f = 0; f < FRAGMENTS; f++) accumulate_mins(acc[t][f], mins, activations, f);
            }
        }
    }
};
