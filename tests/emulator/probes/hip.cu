// Probes of AMD's instructions.
#include <hip/hip_runtime.h>

#define GPU(name) hip##name
#include "probe.h"

hipError_t launch(const Start& start, int* data, hipStream_t stream) {
    hipLaunchKernelGGL(start.kernel, dim3(start.blocks), dim3(start.threads), start.shared_bytes, stream, Probe{data, start.parameter});
    return hipGetLastError();
}

PROBE(nothing) {}
PROBE(swap_lanes) { probe.data[threadIdx.x] = __shfl_xor(probe.data[threadIdx.x], probe.parameter, 32); }
PROBE(reverse_wave) { probe.data[threadIdx.x] = __builtin_amdgcn_permlanex16(0, probe.data[threadIdx.x], 0x89abcdef, 0x01234567, false, false); }
PROBE(permute_bytes) { probe.data[0] = __builtin_amdgcn_perm(probe.data[0], probe.data[1], probe.parameter); }
PROBE(dot) { probe.data[0] = __builtin_amdgcn_sudot4(true, probe.data[0], true, probe.data[1], probe.data[2], false); }

using namespace simt;

#define A(Type) fragment<Type>(probe, 0)
#define B(Type) fragment<Type>(probe, 1)
#define C(Type) fragment<Type>(probe, 2)

PROBE(rdna3_s8) { C(Int8) = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, A(Int4), true, B(Int4), C(Int8), false); }
PROBE(rdna3_f16) { C(Float8) = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(A(Half16), B(Half16), C(Float8)); }
PROBE(rdna4_s8) { C(Int8) = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, A(Int2), true, B(Int2), C(Int8), false); }
PROBE(rdna4_f16) { C(Float8) = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(A(Half8), B(Half8), C(Float8)); }
