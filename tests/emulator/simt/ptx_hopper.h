// Stands in for gpu/vendor/ptx_hopper.h.
#pragma once
#include "ptx.h"

namespace ptx {

// Later GPUs do not have these instructions either.
inline void require_hopper(const char* instruction) { simt::require_instruction(simt::target.sm == 90, instruction); }

inline uint32_t shared_address(const void* pointer) {
    return uint32_t(static_cast<const uint8_t*>(pointer) - reinterpret_cast<const uint8_t*>(emulated_shared));
}

inline void fence_proxy_async() { require_sm(90, "fence.proxy.async"); }

inline void mbarrier_init(uint64_t* barrier, int count) {
    require_sm(90, "mbarrier");
    simt::init_mbarrier(barrier, count);
}
inline void mbarrier_arrive(uint64_t* barrier) { simt::arrive_at_mbarrier(barrier, 0); }
inline uint64_t mbarrier_arrive_state(uint64_t* barrier) { return simt::arrive_at_mbarrier(barrier, 0); }
inline void mbarrier_arrive_expect_tx(uint64_t* barrier, int bytes) { simt::arrive_at_mbarrier(barrier, bytes); }

inline bool mbarrier_try_wait_parity(uint64_t* barrier, int parity) {
    if (simt::has_phase_ended(barrier, parity)) return true;
    simt::sleep();
    return false;
}

// The state of an arrival is the parity of its phase.
inline bool mbarrier_try_wait(uint64_t* barrier, uint64_t state) {
    return mbarrier_try_wait_parity(barrier, int(state));
}

inline void cp_async_bulk(void* shared, const void* global, int bytes, uint64_t* barrier) {
    require_sm(90, "cp.async.bulk");
    simt::start_bulk_copy(shared, global, bytes, barrier);
}

template <int REGISTERS>
void setmaxnreg_inc() {
    require_hopper("setmaxnreg");
}

template <int REGISTERS>
void setmaxnreg_dec() {
    require_hopper("setmaxnreg");
}

inline void wgmma_fence() {
    require_hopper("wgmma");
    simt::fence_warpgroup_mmas();
}
inline void wgmma_commit_group() { simt::commit_warpgroup_mmas(); }

template <int PENDING>
void wgmma_wait_group() {
    simt::finish_warpgroup_mmas(PENDING);
}

template <class T>
void fence_operand(T&) {}

using Mma = simt::WarpgroupMma;

template <int FRAGMENTS>
void wgmma_f16(float (&d)[FRAGMENTS][4], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    simt::start_warpgroup_mma({Mma::f16, 8 * FRAGMENTS, d, a, 0, b, false, accumulate});
}

template <int FRAGMENTS>
void wgmma_f16_transposed_b(float (&d)[FRAGMENTS][4], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    simt::start_warpgroup_mma({Mma::f16, 8 * FRAGMENTS, d, a, 0, b, true, accumulate});
}

template <int FRAGMENTS>
void wgmma_s8(int (&d)[FRAGMENTS][4], uint64_t a, uint64_t b, bool accumulate) {
    simt::start_warpgroup_mma({Mma::s8, 8 * FRAGMENTS, d, nullptr, a, b, false, accumulate});
}

template <int FRAGMENTS>
void wgmma_s8(int (&d)[FRAGMENTS][4], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    simt::start_warpgroup_mma({Mma::s8, 8 * FRAGMENTS, d, a, 0, b, false, accumulate});
}

template <int FRAGMENTS>
void wgmma_u8(int (&d)[FRAGMENTS][4], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    simt::start_warpgroup_mma({Mma::u8, 8 * FRAGMENTS, d, a, 0, b, false, accumulate});
}

}  // namespace ptx
