// Stands in for gpu/vendor/ptx.h.
#pragma once
#include "language.h"

namespace ptx {

inline void require_sm(int sm, const char* instruction) {
    simt::require_instruction(simt::target.sm >= sm, instruction);
}

inline uint16_t cvt_f16_f32(float value) { return simt::bits<uint16_t>(_Float16(value)); }
inline float cvt_f32_f16(uint16_t half) { return float(simt::bits<_Float16>(half)); }

inline uint32_t sub_f16x2(uint32_t a, uint32_t b) {
    auto half = [&](int shift) {
        return uint32_t(cvt_f16_f32(cvt_f32_f16(a >> shift) - cvt_f32_f16(b >> shift))) << shift;
    };
    return half(0) | half(16);
}

inline uint32_t mul_f16x2(uint32_t a, uint32_t b) {
    auto half = [&](int shift) {
        return uint32_t(cvt_f16_f32(cvt_f32_f16(a >> shift) * cvt_f32_f16(b >> shift))) << shift;
    };
    return half(0) | half(16);
}

inline uint32_t cvt_f16x2_f32(float low, float high) {
    require_sm(80, "cvt.f16x2");
    return cvt_f16_f32(low) | uint32_t(cvt_f16_f32(high)) << 16;
}

inline float ex2_approx_ftz(float exponent) { return exponent < -126 ? 0 : exp2f(exponent); }

inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t selectors) {
    auto byte = [&](int i) {
        int8_t chosen = (uint64_t(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7);
        return uint32_t(uint8_t(selectors >> 4 * i & 8 ? chosen >> 7 : chosen)) << 8 * i;
    };
    return byte(0) | byte(1) | byte(2) | byte(3);
}

inline void cp_async_16(void* shared, const void* global) {
    require_sm(80, "cp.async");
    simt::start_copy(shared, global);
}

inline void cp_async_16_evict_first(uint8_t* shared, int offset, const void* global) {
    cp_async_16(shared + offset, global);
}

inline void cp_async_commit_group() {
    require_sm(80, "cp.async");
    simt::commit_copies();
}

template <int PENDING>
void cp_async_wait_group() {
    require_sm(80, "cp.async");
    simt::land_copies(PENDING);
}

inline void griddepcontrol_launch_dependents() {
    require_sm(90, "griddepcontrol");
    simt::admit_dependents();
}

// Only a spinning thread does an acquire load, so it yields to the other threads here.
inline uint32_t ld_acquire_gpu(const uint32_t* address) {
    simt::sleep();
    return *address;
}

inline void red_release_gpu_add(uint32_t* address, uint32_t value) { atomicAdd(address, value); }
inline uint32_t atom_acq_rel_gpu_add(uint32_t* address, uint32_t value) { return atomicAdd(address, value); }

inline void pmevent() {}
inline uint64_t globaltimer() { return simt::nanoseconds(); }

inline void griddepcontrol_wait() {
    require_sm(90, "griddepcontrol");
    simt::await_prerequisites();
}

template <class... Registers>
void ldmatrix(bool transposed, const void* row, Registers&... registers) {
    require_sm(75, "ldmatrix");
    uint32_t loaded[sizeof...(registers)], *next = loaded;
    simt::load_matrices(loaded, sizeof...(registers), transposed, row);
    ((registers = *next++), ...);
}

inline void ldmatrix_x2(uint32_t& r0, uint32_t& r1, const void* row) { ldmatrix(false, row, r0, r1); }
inline void ldmatrix_x4(uint32_t& r0, uint32_t& r1, uint32_t& r2, uint32_t& r3, const void* row) {
    ldmatrix(false, row, r0, r1, r2, r3);
}
inline void ldmatrix_x4_trans(uint32_t& r0, uint32_t& r1, uint32_t& r2, uint32_t& r3, const void* row) {
    ldmatrix(true, row, r0, r1, r2, r3);
}

inline void mma_m8n8k16_s8(int& c0, int& c1, uint32_t a, uint32_t b) {
    int c[] = {c0, c1};
    simt::multiply(simt::target.sm >= 75, simt::MMA_M8N8K16_S8, &a, &b, c);
    c0 = c[0];
    c1 = c[1];
}

inline void mma_m16n8k16_s8(int (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    uint32_t a[] = {a0, a1};
    simt::multiply(simt::target.sm >= 80, simt::MMA_M16N8K16_S8, a, &b, c);
}

inline void mma_m16n8k32_s8(int (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    simt::multiply(simt::target.sm >= 80, simt::MMA_M16N8K32_S8, a, b, c);
}

inline void mma_m16n8k8_f16(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    uint32_t a[] = {a0, a1};
    simt::multiply(simt::target.sm >= 75, simt::MMA_M16N8K8_F16, a, &b, c);
}

inline void mma_m16n8k16_f16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    simt::multiply(simt::target.sm >= 80, simt::MMA_M16N8K16_F16, a, b, c);
}

inline void mma_m16n8k16_f16_f16(uint32_t (&c)[2], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    float sums[4];
    for (int i = 0; i < 4; i++) sums[i] = cvt_f32_f16(c[i / 2] >> i % 2 * 16);
    mma_m16n8k16_f16(sums, a, b);
    for (int i = 0; i < 2; i++) c[i] = cvt_f16x2_f32(sums[2 * i], sums[2 * i + 1]);
}

}  // namespace ptx
