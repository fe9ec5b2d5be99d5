# @package _global_
# Pascal: no tensor cores, so products use dp4a. Sized as a P40.

hardware:
  name: sm_61
  backend: cuda
  arch: sm_61
  units: 30
  memory_gib: 24
  shared_kib: 48
  matrix: dot
  async_copy: false
  dependent_launch: false
  min_toolkit: "12.0"
  dropped_in_toolkit: "13.0"
