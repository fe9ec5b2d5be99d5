"""Template parameters of the CPU kernels, which `luce tune` searches."""

from dataclasses import dataclass


@dataclass
class CpuKernels:
    pass
