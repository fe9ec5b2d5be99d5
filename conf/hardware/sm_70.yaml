# @package _global_
# Volta: its tensor cores take no integers, so products use dp4a. Sized as a V100.

hardware:
  name: sm_70
  backend: cuda
  arch: sm_70
  units: 80
  memory_gib: 32
  shared_kib: 96
  matrix: dot
  async_copy: false
  dependent_launch: false
  min_toolkit: "12.0"
  dropped_in_toolkit: "13.0"

kernels:
  gpu:
    few: # no asynchronous copy, so two blocks share a multiprocessor's 96 KiB and take turns to load
      blocks_per_unit: 2
      shared_kib: 31
      min_tiles: 4
      max_tiles: 8
      balanced_rows: 16
    many: # a lane holds a whole row of weights, which leaves registers for one tile
      tile_warps: 4
      row_warps: 2
      warp_tiles: 1
      warp_rows: 16
    attention: # and for a quarter of a head
      few: {query_warps: 2, dim_warps: 4}
      many: {query_warps: 2, dim_warps: 4}
