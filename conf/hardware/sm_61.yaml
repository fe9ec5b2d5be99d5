# @package _global_
# Pascal: no tensor cores, so GEMMs use dp4a. Sized as a P40.

hardware:
  name: sm_61
  backend: cuda
  arch: sm_61
  compute_units: 30
  memory_gib: 23.8 # what the driver offers of 24 GB
  shared_kib: 48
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
      max_tiles: 8
      balanced_tokens: 16
      barrier_accumulators: 16 # a higher value makes the compiler spill registers
    large_m: # a lane holds a whole row of weights, which leaves registers for only one tile per warp
      n_warps: 4
      m_warps: 2
      warp_tiles: 1
      warp_m: 16
    attention: # a warp has registers for a quarter of a head's dimensions
      splits: 15 # with more, their merge spills registers where it is a GEMM's prologue
      decode: {query_warps: 2, dim_warps: 4}
      prefill: {query_warps: 2, dim_warps: 4}
