# @package _global_
# Turing: smaller matrix tiles than its successors, and no bf16. Sized as a Titan RTX.

hardware:
  name: sm_75
  backend: cuda
  arch: sm_75
  units: 72
  memory_gib: 24
  shared_kib: 64
  matrix: mma_turing
  async_copy: false
  dependent_launch: false
  min_toolkit: "12.0"

kernels:
  gpu:
    few: # no asynchronous copy, so two blocks share the 64 KiB and take turns to load
      blocks_per_unit: 2
      shared_kib: 31
      min_tiles: 4
      balanced_rows: 56
      firm_sums: 12 # or the compiler spills
    many: # 64 outputs by 48 rows, so that two blocks fit here too
      tile_warps: 4
      row_warps: 1
      warp_tiles: 1
      warp_rows: 48
