# @package _global_
# NVIDIA H100 SXM.
defaults:
  - sm_90
  - _self_

hardware:
  name: h100
  device_names: [H100]
  units: 132
  memory_gib: 80
  bandwidth_gbs: 3350

batch: # there is memory to spare, and long prompts gain from fewer passes
  rows: 2048

kernels:
  gpu: # found by `luce tune` with Qwen3.6-27B
    many: # 128 outputs by 64 rows, of which two blocks share a multiprocessor
      row_warps: 1
      stages: 2
    attention:
      few_rows: 32
