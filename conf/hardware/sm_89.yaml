# @package _global_
# Ada. Sized as an RTX 4090.

hardware:
  name: sm_89
  backend: cuda
  arch: sm_89
  compute_units: 128
  memory_gib: 23.5 # what the driver offers of 24 GB
  desktop_gib: 1
  shared_kib: 99
  matrix: mma
  async_copy: true
  dependent_launch: false
  min_toolkit: "12.0"

kernels:
  gpu:
    small_m: # twice Ampere's arithmetic throughput, with about the same memory bandwidth
      balanced_tokens: 128
      barrier_accumulators: 12 # a higher value makes the compiler spill registers
    large_m: # N = 128, M = 64 is the largest thread block of which two fit in 99 KiB
      warp_m: 32
      stages: 2
    attention:
      transposed:
        fp16_accumulators: true # a GeForce card's MMAs are twice as fast with them
      latent:
        fp16_accumulators: true
