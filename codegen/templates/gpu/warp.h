// Warp-level and block-level helpers, built on the vendor layer.
#pragma once
#include "common/portable.h"

#define UNROLL _Pragma("unroll")

// The block's dynamic shared memory. Each op lays it out for itself.
extern __shared__ uint4 dynamic_shared[];

DEVICE uint8_t* shared_memory() { return reinterpret_cast<uint8_t*>(dynamic_shared); }
DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }

DEVICE uint64_t shuffle_xor_64(uint64_t value, int mask) {
    return uint64_t(shuffle_xor(uint32_t(value >> 32), mask)) << 32 | shuffle_xor(uint32_t(value), mask);
}

// Butterfly reductions within each group of LANES lanes, over those LANE_STRIDE apart. Every lane gets the result.
template <int LANES = 32, int LANE_STRIDE = 1, class T>
DEVICE T warp_sum(T value) {
    UNROLL for (int mask = LANE_STRIDE; mask < LANES; mask *= 2) value += shuffle_xor(value, mask);
    return value;
}

template <int LANES = 32, int LANE_STRIDE = 1>
DEVICE float warp_max(float value) {
    UNROLL for (int mask = LANE_STRIDE; mask < LANES; mask *= 2) value = fmaxf(value, shuffle_xor(value, mask));
    return value;
}

// COUNT values, aligned so that they move in the widest vector loads and stores that their size allows.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT % 16 ? sizeof(T) * (COUNT & -COUNT) : 16) Pack {
    T data[COUNT];

    DEVICE T& operator[](int i) { return data[i]; }
    DEVICE const T& operator[](int i) const { return data[i]; }
    static DEVICE Pack load(const void* from) { return *static_cast<const Pack*>(from); }
    DEVICE void store(void* to) const { *static_cast<Pack*>(to) = *this; }
};

DEVICE uint32_t pack_fp16x2(float low, float high) { return to_fp16(low) | uint32_t(to_fp16(high)) << 16; }
DEVICE float unpack_fp16(uint32_t pair, int which) { return from_fp16(uint16_t(pair >> 16 * which)); }
// Saturates, so that an outlier does not become infinite in fp16.
DEVICE float clamp_to_fp16(float value) { return fminf(fmaxf(value, -65504.f), 65504.f); }

DEVICE uint32_t bf16x2_to_fp16x2(uint32_t pair) {
    return pack_fp16x2(clamp_to_fp16(bits_as<float>(pair << 16)), clamp_to_fp16(bits_as<float>(pair & 0xffff0000)));
}

// The fp16 value 1024 has an ULP of 1, so its mantissa can hold a small integer.
constexpr uint32_t FP16X2_1024 = 0x64006400;
// So has the float 1.5 * 2^23. Adding it converts between an integer and a float more cheaply than an instruction does.
constexpr int MAGIC_BIAS_BITS = 0x4b400000;
constexpr float MAGIC_BIAS = 12582912.f;

DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(fminf(-x, 80.f))); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float gelu(float x) { return x * sigmoid(x * fmaf(x * x, 0.0713548163f, 1.5957691216f)); }
DEVICE float softplus(float x) { return x > 20.f ? x : log1pf(__expf(x)); }

// Copies a series of ranges, `stride` apart in global memory, to shared memory. The whole block takes part.
// Each range has the same size: a multiple of 16 bytes, and at most MAX_BYTES.
template <int THREADS, int MAX_BYTES, bool IS_STREAMING = false>
class StridedCopier {
public:
    DEVICE StridedCopier(const uint8_t* first, int bytes, int stride)
        : from_(first + threadIdx.x * 16), remaining_(bytes - threadIdx.x * 16), stride_(stride) {}

    DEVICE void copy_next(uint8_t* shared) {
        UNROLL for (int offset = 0; offset < MAX_BYTES; offset += THREADS * 16)
            if (offset < remaining_) {
                if constexpr (IS_STREAMING) async_copy_16_streaming(shared + threadIdx.x * 16, offset, from_ + offset);
                else async_copy_16(shared + threadIdx.x * 16 + offset, from_ + offset);
            }
        from_ += stride_;
    }

private:
    const uint8_t* from_;
    int remaining_, stride_;
};
