# @package _global_
# RDNA4. Sized as an R9700, whose 64 compute units make 32 work-group processors.

hardware:
  name: gfx1201
  backend: hip
  arch: gfx1201
  units: 32
  memory_gib: 32
  shared_kib: 64
  matrix: wmma_rdna4
  async_copy: false
  dependent_launch: false
  min_toolkit: "6.4"
