# @package _global_
# Blackwell for desktops. Sized as an RTX 5090.

hardware:
  name: sm_120
  backend: cuda
  arch: sm_120
  compute_units: 170
  memory_gib: 31.3 # what the driver offers of 32 GB
  desktop_gib: 1
  shared_kib: 99
  matrix: mma
  async_copy: true
  dependent_launch: true
  min_toolkit: "12.8"

kernels:
  gpu:
    small_m: # the pipeline stages leave shared memory for the small kernels that overlap the GEMM
      shared_kib: 88
      balanced_tokens: 96
      barrier_accumulators: 12 # a higher value makes the compiler spill registers
      wide_tiles: 8 # a higher value makes the compiler spill registers
    large_m: # N = 128, M = 64 is the largest thread block of which two fit in 99 KiB
      warp_m: 32
      stages: 2
    attention:
      transposed:
        fp16_accumulators: true # a GeForce card's MMAs are twice as fast with them
      latent:
        fp16_accumulators: true
