// The headers of HIP 5, which Debian 12 ships, leave their fences to a function that the device libraries of
// ROCm 6 no longer have. luce includes this file in every HIP unit when it meets that pair.
#pragma once
#include <hip/hip_runtime.h>

extern "C" __device__ __forceinline__ void __atomic_work_item_fence(__cl_mem_fence_flags, __memory_order order,
                                                                    __memory_scope scope) {
    if (scope == __memory_scope_all_svm_devices) __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
    else if (scope == __memory_scope_device) __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
    else if (order == __memory_order_release) __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    else if (order == __memory_order_acquire) __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
    else __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
}
