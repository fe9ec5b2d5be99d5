# @package _global_
# Turing: smaller matrix tiles than its successors, and no bf16. Sized as a Titan RTX.

hardware:
  name: sm_75
  backend: cuda
  arch: sm_75
  units: 72
  memory_gib: 24
  shared_kib: 64
  matrix: mma_turing
  async_copy: false
  dependent_launch: false
  min_toolkit: "12.0"
