// The two GEMMs of attention_transposed.h for one warp, with mma.sync or with Hopper's wgmma.
//
// In both, A is a KV tile that passes through registers (kv_fragments.h), and B is in shared memory as core matrices:
//
//   Q   [query / 8][16 bytes of dimensions][query % 8], in fp16, or in int8 with Spec::INT8_QUERIES
//   P   [query / 8][key / 8][key % 8][query % 8] in fp16, which is the order of the scores' accumulators
#pragma once
#include "gpu/matrix/core_matrices.h"
#include "gpu/tiles/kv_cache.h"
#include "gpu/tiles/kv_fragments.h"

template <class Spec>
struct TransposedMma {
    using Cache = KvCache<typename Spec::Heads>;
    using Keys = KvFragments<typename Cache::Keys>;
    using Values = KvFragments<typename Cache::Values>;
    static constexpr int BLOCKS = Spec::Heads::HEAD_DIM / 32;
    static constexpr int KEY_STEPS = Cache::TILE_TOKENS / 16;
    // The bytes of Q and of P that belong to one fragment of eight queries.
    static constexpr int Q_FRAGMENT_BYTES = 8 * Spec::Heads::HEAD_DIM * (Spec::INT8_QUERIES ? 1 : 2);
    static constexpr int P_FRAGMENT_BYTES = 8 * Cache::TILE_TOKENS * 2;
    static constexpr int K_STEP_BYTES = 2 * CORE_MATRIX_BYTES;

    // scores = K Q^T, for the 16 keys from `first_key` on.
    template <int FRAGMENTS>
    static DEVICE void score(float (&scores)[FRAGMENTS][4], uint8_t* keys, int first_key, const uint8_t* queries) {
        if constexpr (Spec::WARPGROUP_MMA) {
            uint64_t descriptor = warpgroup::descriptor(queries, CORE_MATRIX_BYTES, Q_FRAGMENT_BYTES);
            typename Keys::KeyCodes codes = Keys::load_key_codes(keys, first_key, 0);
            UNROLL for (int block = 0; block < BLOCKS; block++) {
                FragmentA a[2];
                Keys::convert_keys(a, codes);
                // The next block's loads come before the wait, across which the compiler would not move them.
                if (block + 1 < BLOCKS) codes = Keys::load_key_codes(keys, first_key, block + 1);
                warpgroup::arrive(a);
                UNROLL for (int k_step = 2 * block; k_step < 2 * block + 2; k_step++)
                    ptx::wgmma_f16(scores, a[k_step % 2].data, warpgroup::advanced(descriptor, k_step * K_STEP_BYTES),
                                   k_step > 0);
                ptx::wgmma_commit_group();
                // The next block is dequantized while this one is multiplied, in the registers of the one before.
                ptx::wgmma_wait_group<1>();
            }
            warpgroup::finish(scores);
        } else {
            UNROLL for (int f = 0; f < FRAGMENTS; f++)
                UNROLL for (int i = 0; i < 4; i++) scores[f][i] = 0;
            if constexpr (Spec::INT8_QUERIES) {
                // This and the mainloop's branch hint gain about 1% at long context, from sm_86 PTX on an H100.
                _Pragma("unroll 2") for (int block = 0; block < BLOCKS; block += 2)
                    score_int8(scores, keys, first_key, queries, block);
            } else {
                _Pragma("unroll 1") for (int block = 0; block < BLOCKS; block += 2)
                    UNROLL for (int n = 0; n < 2; n++) score_fp16(scores, keys, first_key, queries, block + n);
            }
        }
    }

    // out += V^T P, for one block of 32 dimensions.
    template <int FRAGMENTS>
    static DEVICE void accumulate(float (&out)[2][FRAGMENTS][4], uint8_t* values, int block, const uint8_t* p) {
        FragmentA a[KEY_STEPS][2];
        if constexpr (Spec::WARPGROUP_MMA) {
            uint64_t descriptor = warpgroup::descriptor(p, CORE_MATRIX_BYTES, P_FRAGMENT_BYTES);
            UNROLL for (int tile = 0; tile < 2; tile++) warpgroup::fence_accumulators(out[tile]);
            UNROLL for (int k_step = 0; k_step < KEY_STEPS; k_step++) {
                Values::load_values(a[k_step], values, 16 * k_step, block);
                warpgroup::arrive(a[k_step]);
                UNROLL for (int tile = 0; tile < 2; tile++)
                    ptx::wgmma_f16_transposed_b(out[tile], a[k_step][tile].data,
                                                warpgroup::advanced(descriptor, k_step * K_STEP_BYTES), true);
            }
            ptx::wgmma_commit_group();
            warpgroup::finish(out[0], out[1]);
        } else {
            UNROLL for (int k_step = 0; k_step < KEY_STEPS; k_step++)
                Values::load_values(a[k_step], values, 16 * k_step, block);
            UNROLL for (int f = 0; f < FRAGMENTS; f++) {
                if (f % 2 == 0) hard_scheduling_barrier();
                FragmentB b[KEY_STEPS / 2][2];
                UNROLL for (int n = 0; n < KEY_STEPS / 2; n++)
                    load_core_matrices_transposed(b[n], p + f * P_FRAGMENT_BYTES + 2 * n * K_STEP_BYTES);
                UNROLL for (int tile = 0; tile < 2; tile++) accumulate_fragment(out[tile][f], a, tile, b);
            }
        }
    }

private:
    template <int FRAGMENTS>
    static DEVICE void score_fp16(float (&scores)[FRAGMENTS][4], uint8_t* keys, int first_key, const uint8_t* queries,
                                  int block) {
        FragmentA a[2];
        Keys::convert_keys(a, Keys::load_key_codes(keys, first_key, block));
        UNROLL for (int f = 0; f < FRAGMENTS; f++) {
            FragmentB b[2];
            // With the most accumulators, loading Q any further ahead would spill registers.
            if (FRAGMENTS * BLOCKS > 64 && f % 2 == 0) hard_scheduling_barrier();
            load_core_matrices(b, queries + f * Q_FRAGMENT_BYTES + 2 * block * K_STEP_BYTES);
            UNROLL for (int k_step = 0; k_step < 2; k_step++) mma_fp16(scores[f], a[k_step], b[k_step]);
        }
    }

    // Adds two blocks. Each MMA covers one block, and so its result takes one scale for each key.
    template <int FRAGMENTS>
    static DEVICE void score_int8(float (&scores)[FRAGMENTS][4], uint8_t* keys, int first_key, const uint8_t* queries,
                                  int block) {
        FragmentA a[2];
        float scales[2][2];
        UNROLL for (int n = 0; n < 2; n++)
            Keys::convert_keys_int8(a[n], scales[n], Keys::load_key_codes(keys, first_key, block + n));
        UNROLL for (int f = 0; f < FRAGMENTS; f++) {
            FragmentB b[2];
            if (f % 2 == 0) hard_scheduling_barrier();
            load_core_matrices(b, queries + f * Q_FRAGMENT_BYTES + block * K_STEP_BYTES);
            UNROLL for (int n = 0; n < 2; n++) {
                int dots[4] = {MAGIC_BIAS_BITS, MAGIC_BIAS_BITS, MAGIC_BIAS_BITS, MAGIC_BIAS_BITS};
                mma_int8(dots, a[n], b[n]);
                UNROLL for (int i = 0; i < 4; i++)
                    scores[f][i] = fmaf(bits_as<float>(dots[i]) - MAGIC_BIAS, scales[n][i / 2], scores[f][i]);
            }
        }
    }

    // A GeForce card's MMAs are twice as fast with fp16 accumulators. Those sum only one tile, and then join fp32 ones.
    static DEVICE void accumulate_fragment(float (&out)[4], const FragmentA (&a)[KEY_STEPS][2], int tile,
                                           const FragmentB (&b)[KEY_STEPS / 2][2]) {
        if constexpr (Spec::Heads::FP16_ACCUMULATORS) {
            uint32_t sums[2] = {};
            UNROLL for (int k_step = 0; k_step < KEY_STEPS; k_step++)
                ptx::mma_m16n8k16_f16_f16(sums, a[k_step][tile].data, b[k_step / 2][k_step % 2].data);
            UNROLL for (int i = 0; i < 4; i++) out[i] += unpack_fp16(sums[i / 2], i % 2);
        } else {
            UNROLL for (int k_step = 0; k_step < KEY_STEPS; k_step++)
                mma_fp16(out, a[k_step][tile], b[k_step / 2][k_step % 2]);
        }
    }
};
