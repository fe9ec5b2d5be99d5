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
