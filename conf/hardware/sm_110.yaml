# @package _global_
# Blackwell in Jetson modules. Sized as an AGX Thor.

hardware:
  name: sm_110
  backend: cuda
  arch: sm_110
  units: 20
  memory_gib: 128
  unified_memory: true
  shared_kib: 227
  matrix: mma
  async_copy: true
  dependent_launch: true
  min_toolkit: "13.0"
