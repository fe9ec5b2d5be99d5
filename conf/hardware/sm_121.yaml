# @package _global_
# Blackwell beside a Grace CPU. Sized as a GB10.

hardware:
  name: sm_121
  backend: cuda
  arch: sm_121
  units: 48
  memory_gib: 128
  unified_memory: true
  shared_kib: 99
  matrix: mma
  async_copy: true
  dependent_launch: true
  min_toolkit: "12.9"
