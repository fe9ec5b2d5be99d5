"""Template parameters of the GPU kernels. A hardware config gives starting values; `luce tune` searches them."""

from dataclasses import dataclass


@dataclass
class GpuKernels:
    few_stages: int = 4
