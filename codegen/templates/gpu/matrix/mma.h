// The matrix layer for Ampere and later, where each operation is one mma instruction.
#pragma once
#include "gpu/matrix/ldmatrix.h"

DEVICE void mma_int8(int (&acc)[4], const FragmentA& a, const FragmentB& b) {
    ptx::mma_m16n8k32_s8(acc, a.data, b.data);
}

DEVICE void mma_int8_k16(int (&acc)[4], const FragmentA& a, const FragmentB& b, int half) {
    ptx::mma_m16n8k16_s8(acc, a[2 * half], a[2 * half + 1], b[half]);
}

DEVICE void mma_fp16(float (&acc)[4], const FragmentA& a, const FragmentB& b) {
    ptx::mma_m16n8k16_f16(acc, a.data, b.data);
}

// Returns the sum of STEPS products as four fp16 values, in the order of the accumulators.
// A GeForce card's MMAs are twice as fast with fp16 accumulators. Only this matrix layer has them.
template <int STEPS>
DEVICE Pack<uint32_t, 2> mma_fp16_in_fp16(const FragmentA (&a)[STEPS], const FragmentB (&b)[STEPS][2], int column) {
    Pack<uint32_t, 2> sums = {};
    UNROLL for (int step = 0; step < STEPS; step++)
        ptx::mma_m16n8k16_f16_f16(sums.data, a[step].data, b[step][column].data);
    return sums;
}
