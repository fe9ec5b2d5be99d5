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
