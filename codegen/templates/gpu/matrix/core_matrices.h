// MMA operands in shared memory, laid out as core matrices: 8 rows of 16 bytes, contiguous in 128 bytes.
//
// Both ldmatrix and Hopper's wgmma read this layout without bank conflicts, and it needs no padding or swizzle.
// So one kernel can serve either instruction. It is for the `mma` matrix layer only.
#pragma once
#include "gpu/op.h"
#include "gpu/vendor/ptx_hopper.h"

constexpr int CORE_MATRIX_BYTES = 128;

// Loads the B fragments of two K steps from four successive core matrices. The rows of those are B's columns.
DEVICE void load_core_matrices(FragmentB (&b)[2], const uint8_t* shared) {
    ptx::ldmatrix_x4(b[0][0], b[0][1], b[1][0], b[1][1], shared + 16 * lane_index());
}

// The same, where the rows of the core matrices are B's values of K.
DEVICE void load_core_matrices_transposed(FragmentB (&b)[2], const uint8_t* shared) {
    ptx::ldmatrix_x4_trans(b[0][0], b[0][1], b[1][0], b[1][1], shared + 16 * lane_index());
}

// Rounds four values, times `factor`, to the bytes of one register.
DEVICE uint32_t round_to_int8x4(const float (&values)[4], float factor) {
    auto rounded = [&](int i) { return bits_as<uint32_t>(fmaf(values[i], factor, MAGIC_BIAS)); };
    return ptx::prmt(ptx::prmt(rounded(0), rounded(1), 0x40), ptx::prmt(rounded(2), rounded(3), 0x40), 0x5410);
}

// A warpgroup is four successive warps. Its wgmma multiplies 64 rows of A, and runs asynchronously.
// A warp's share is 16 rows, and its A registers and accumulators have the same layout as in mma.
namespace warpgroup {

constexpr int WARPS = 4, THREADS = 32 * WARPS;

// The shuffle tells the compiler that the value is uniform, which keeps descriptors in uniform registers.
DEVICE int index() { return __shfl_sync(0xffffffff, int(threadIdx.x) / THREADS, 0); }

// Describes an operand without swizzle. The strides are between core matrices: along K, and along M or N.
DEVICE uint64_t descriptor(const uint8_t* shared, int k_stride, int row_stride) {
    const uint32_t start = ptx::shared_address(shared) / 16 & 0x3fff;
    return uint64_t(row_stride / 16) << 32 | uint32_t(k_stride / 16) << 16 | start;
}

// Describes an operand whose rows of 128 bytes have the 128-byte swizzle. It must start at a multiple of 1,024 bytes.
// Dynamic shared memory does so, in a kernel that has no static shared memory.
DEVICE uint64_t swizzled_descriptor(const uint8_t* shared) { return uint64_t(1) << 62 | descriptor(shared, 16, 1024); }

// Moves a descriptor's start address.
DEVICE uint64_t advanced(uint64_t descriptor, int bytes) { return descriptor + bytes / 16; }

// A thread must call this between its writes to shared memory and the barrier after which a wgmma reads them.
DEVICE void publish_shared_memory() { ptx::fence_proxy_async(); }

template <class T, int FRAGMENTS>
DEVICE void fence_accumulators(T (&acc)[FRAGMENTS][4]) {
    UNROLL for (int f = 0; f < FRAGMENTS; f++)
        UNROLL for (int i = 0; i < 4; i++) ptx::fence_operand(acc[f][i]);
}

// Orders the writes of these A fragments, and of the accumulators, before the wgmmas that follow.
template <int COUNT>
DEVICE void arrive(FragmentA (&a)[COUNT]) {
    UNROLL for (int n = 0; n < COUNT; n++)
        UNROLL for (int reg = 0; reg < 4; reg++) ptx::fence_operand(a[n][reg]);
    ptx::wgmma_fence();
}

// Waits for all committed wgmmas, after which their accumulators may be read.
template <class... Accumulators>
DEVICE void finish(Accumulators&... accumulators) {
    ptx::wgmma_wait_group<0>();
    (fence_accumulators(accumulators), ...);
}

}  // namespace warpgroup
