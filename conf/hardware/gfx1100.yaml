# @package _global_
# RDNA3. Sized as an RX 7900 XTX, whose 96 compute units make 48 work-group processors.

hardware:
  name: gfx1100
  backend: hip
  arch: gfx1100
  units: 48
  memory_gib: 24
  shared_kib: 64
  matrix: wmma_rdna3
  async_copy: false
  dependent_launch: false
  min_toolkit: "6.0"
