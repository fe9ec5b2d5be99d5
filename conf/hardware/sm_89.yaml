# @package _global_
# Ada. Sized as an RTX 4090.

hardware:
  name: sm_89
  backend: cuda
  arch: sm_89
  units: 128
  memory_gib: 24
  shared_kib: 99
  matrix: mma
  async_copy: true
  dependent_launch: false
  min_toolkit: "12.0"

kernels:
  gpu:
    few: # twice Ampere's arithmetic on about the same memory
      balanced_rows: 128
      firm_sums: 12 # or the compiler spills
    many: # 128 outputs by 64 rows is the most that fits twice in 99 KiB
      warp_rows: 32
      stages: 2
