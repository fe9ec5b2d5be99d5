# @package _global_
# Ampere for desktops. Sized as an RTX 3090.

hardware:
  name: sm_86
  backend: cuda
  arch: sm_86
  compute_units: 82
  memory_gib: 23.56 # CUDA sees 24,126 MiB
  desktop_gib: 1
  shared_kib: 99
  matrix: mma
  async_copy: true
  dependent_launch: false
  min_toolkit: "12.0"

kernels:
  gpu:
    small_m: # memory is slow, so the GEMM stays memory-bound up to a larger M
      balanced_tokens: 56
      barrier_accumulators: 24 # a higher value makes the compiler spill registers
      min_stages: 2 # a block may then have more tiles; measured through PTX on an H100
    large_m: # N = 128, M = 64 is the largest thread block of which two fit in 99 KiB
      warp_m: 32
      stages: 2
    attention:
      transposed:
        fp16_accumulators: true # a GeForce card's MMAs are twice as fast with them
      latent:
        fp16_accumulators: true
