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
