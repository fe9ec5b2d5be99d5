# @package _global_
# Blackwell for desktops. Sized as an RTX 5090.

hardware:
  name: sm_120
  backend: cuda
  arch: sm_120
  units: 170
  memory_gib: 32
  shared_kib: 99
  matrix: mma
  async_copy: true
  dependent_launch: true
  min_toolkit: "12.8"

kernels:
  gpu:
    few: # the ring leaves room for the small kernels that overlap it
      shared_kib: 88
      balanced_rows: 96
      firm_sums: 12 # or the compiler spills
      wide_tiles: 8 # likewise
    many: # 128 outputs by 64 rows is the most that fits twice in 99 KiB
      warp_rows: 32
      stages: 2
