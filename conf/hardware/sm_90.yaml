# @package _global_
# Hopper. Sized as an H100 SXM.

hardware:
  name: sm_90
  backend: cuda
  arch: sm_90
  compute_units: 132
  memory_gib: 79.1 # what the driver offers of 80 GB
  shared_kib: 227
  matrix: mma
  async_copy: true
  dependent_launch: true
  warpgroup_mma: true
  min_toolkit: "12.0"

batch: # there is memory to spare for the draft trees of several users
  outputs: 128
  tree_tokens: 128

kernels:
  gpu:
    permute_scales: true
    small_m: # measured on an H100
      shared_kib: 108
      min_stages: 2
    mid_m: # this covers eight requests that each verify a draft tree
      enabled: true
    large_m: # N = 128, M = 128 with three pipeline stages; measured on an H100
      warp_m: 64
    w8a8: # memory is fast enough that even a short prefill gains
      min_tokens: 257
      block_n: 160
    encoder:
      chunk_patches: 4096
    recurrence:
      batch_columns: 4
