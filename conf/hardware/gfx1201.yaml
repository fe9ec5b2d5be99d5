# @package _global_
# RDNA4. Sized as an R9700, whose 64 compute units make 32 work-group processors.

hardware:
  name: gfx1201
  backend: hip
  arch: gfx1201
  compute_units: 32
  memory_gib: 31.8 # what the driver offers of 32 GB
  desktop_gib: 1
  shared_kib: 64
  matrix: wmma_rdna4
  async_copy: false
  dependent_launch: false
  min_toolkit: "6.4"

kernels:
  gpu:
    small_m: # no async copy, so four thread blocks share a WGP's 128 KiB and hide each other's loads
      blocks_per_sm: 4
      shared_kib: 32
      min_tiles: 4
      max_tiles: 8
    large_m: # N = 64, M = 64: WMMA's wide operands leave registers for only one tile per warp
      n_warps: 4
      m_warps: 2
      warp_tiles: 1
      warp_m: 32
    attention: # a warp has registers for half of a head's dimensions, if eight warps share the dequantization
      decode: {query_warps: 4, dim_warps: 2}
      prefill: {query_warps: 4, dim_warps: 2}
