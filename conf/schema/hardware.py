"""Describes a device. Templates ask for these capabilities, never for the name of a card."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated

from pydantic import Field, NonNegativeInt

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
# cpu, cuda:N, hip:N, or the name of a hardware config (conf/devices.py).
DeviceName = Annotated[str, Field(pattern=r"^((cuda|hip):[0-9]{1,3}|\w[\w.-]*)$", coerce_numbers_to_str=True)]
Release = Annotated[str, Field(pattern=r"^[0-9]+\.[0-9]+$", coerce_numbers_to_str=True)]


class Backend(StrEnum):
    cpu = "cpu"
    cuda = "cuda"
    hip = "hip"


class Matrix(StrEnum):
    """These are the instruction sets with which a GPU multiplies matrix fragments."""

    dot = "dot"  # dp4a and fp32 FMA, with no tensor cores
    mma_turing = "mma_turing"  # m8n8k16 for int8, m16n8k8 for fp16
    mma = "mma"  # m16n8k32 for int8, m16n8k16 for fp16
    wmma_rdna3 = "wmma_rdna3"
    wmma_rdna4 = "wmma_rdna4"


# An arch reaches the compiler's command line, so it is validated. Each entry is a pattern and its description.
_ARCH_FORMS = {
    Backend.cpu: ("avx512|avx2|neon|portable", "avx512, avx2, neon or portable"),
    Backend.cuda: ("sm_[0-9]{2,3}[af]?", "a name such as sm_86"),
    Backend.hip: ("gfx[0-9a-f]{3,4}", "a name such as gfx1100"),
}


@dataclass
class HardwareConfig:
    name: Annotated[str, Field(coerce_numbers_to_str=True)] = "cpu"
    backend: Backend = Backend.cpu
    # On a GPU, a name such as sm_86 or gfx1100. On a CPU, the SIMD instruction set: avx512, avx2, neon or portable.
    arch: str = "portable"
    # `hardware=auto` recognises this card by any of these phrases in the device name that the driver reports.
    device_names: list[str] = field(default_factory=list)
    # The number of SMs on NVIDIA, of work-group processors (pairs of CUs) on AMD, or of threads on a CPU.
    compute_units: Annotated[int, Field(ge=1, le=4096)] = 1
    # The memory that the driver offers to programs, which is less than the card's nominal size.
    memory_gib: Amount = 0.0
    unified_memory: bool = False
    # The rated memory bandwidth in GB/s, or 0 if it is unknown.
    bandwidth_gbs: Amount = 0.0
    # The max shared memory of one thread block.
    shared_kib: NonNegativeInt = 0
    matrix: Matrix = Matrix.dot
    # Whether the GPU has cp.async, which copies from global to shared memory asynchronously.
    async_copy: bool = False
    # Programmatic dependent launch: a kernel may start, and prefetch its weights, before the previous one has ended.
    dependent_launch: bool = False
    # The oldest CUDA or ROCm release that compiles for `arch`, and the first that no longer does.
    min_toolkit: Release | None = None
    dropped_in_toolkit: Release | None = None
    # The rated dense MMA throughput at the boost clock, or 0 if it is unknown. Only the roofline uses these.
    # An fp16 rate is named after its operands' type and then its accumulator's.
    int8_tops: Amount = 0.0
    fp16_fp32_tflops: Amount = 0.0
    fp16_fp16_tflops: Amount = 0.0
    # What a desktop usually takes of the card. It applies to a plan that is made without measuring the free memory.
    desktop_gib: Amount = 0.0
    # Whether the GPU has Hopper's wgmma and TMA.
    warpgroup_mma: bool = False

    @property
    def has_warpgroup_mma(self) -> bool:
        """Later GPUs dropped wgmma, and they may inherit Hopper's config with an `arch` of their own."""
        return self.warpgroup_mma and self.arch in ("sm_90", "sm_90a") and self.matrix is Matrix.mma

    @property
    def cuda_architecture(self) -> str:
        """Names the compiler's target, as CMake does. wgmma needs the target that is specific to Hopper."""
        return "90a" if self.has_warpgroup_mma else self.arch.removeprefix("sm_")

    def __post_init__(self) -> None:
        pattern, expected = _ARCH_FORMS[self.backend]
        if not re.fullmatch(pattern, self.arch):
            raise ValueError(f"hardware.arch cannot be {self.arch!r} on the {self.backend} back end: use {expected}")
