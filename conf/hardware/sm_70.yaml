# @package _global_
# Volta: its tensor cores have no int8 mode, so GEMMs use dp4a. Sized as a V100.

hardware:
  name: sm_70
  backend: cuda
  arch: sm_70
  compute_units: 80
  memory_gib: 31.7 # what the driver offers of 32 GB
  shared_kib: 96
  matrix: dot
  async_copy: false
  dependent_launch: false
  min_toolkit: "12.0"
  dropped_in_toolkit: "13.0"

kernels:
  gpu:
    small_m: # no cp.async, so two thread blocks share an SM's 96 KiB and hide each other's loads
      blocks_per_sm: 2
      shared_kib: 31
      min_tiles: 4
      max_tiles: 6 # with more, two thread blocks leave a thread too few registers
      balanced_tokens: 16
    large_m: # a lane holds a whole row of weights, which leaves registers for only one tile per warp
      n_warps: 4
      m_warps: 2
      warp_tiles: 1
      warp_m: 16
    attention: # a warp has registers for a quarter of a head's dimensions
      decode: {query_warps: 2, dim_warps: 4}
      prefill: {query_warps: 2, dim_warps: 4}
