# @package _global_
# This machine's processor. Its vector path (`arch`), cores and memory are detected.

hardware:
  name: cpu
  backend: cpu
  unified_memory: true
