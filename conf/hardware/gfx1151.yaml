# @package _global_
# RDNA3.5. Sized as a Strix Halo, whose 40 compute units make 20 work-group processors.

hardware:
  name: gfx1151
  backend: hip
  arch: gfx1151
  units: 20
  memory_gib: 128
  unified_memory: true
  shared_kib: 64
  matrix: wmma_rdna3
  async_copy: false
  dependent_launch: false
  min_toolkit: "6.4"
