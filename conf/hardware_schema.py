"""What luce knows of a device. Templates ask for these capabilities, never for a product's name."""

from dataclasses import dataclass, field
from enum import StrEnum


class Backend(StrEnum):
    cpu = "cpu"
    cuda = "cuda"
    hip = "hip"


class Matrix(StrEnum):
    """The instructions that multiply tiles on a GPU."""

    dot = "dot"  # four-way integer dot products and plain floats
    mma_turing = "mma_turing"  # m8n8k16 for integers, m16n8k8 for halves
    mma = "mma"  # m16n8k32 and m16n8k16
    wmma_rdna3 = "wmma_rdna3"
    wmma_rdna4 = "wmma_rdna4"


@dataclass
class HardwareConfig:
    name: str = "cpu"
    backend: Backend = Backend.cpu
    # sm_86 or gfx1100; on a CPU the vector path: avx512, avx2, neon or portable.
    arch: str = "portable"
    # Words of the driver's device name by which `hardware=auto` knows this product.
    device_names: list[str] = field(default_factory=list)
    # Multiprocessors (on AMD, work-group processors: pairs of compute units), or CPU threads.
    units: int = 1
    memory_gib: float = 0.0
    unified_memory: bool = False
    # Rated memory bandwidth in GB/s; 0 when unknown.
    bandwidth_gbs: float = 0.0
    # The most shared memory that one block may use.
    shared_kib: int = 0
    matrix: Matrix = Matrix.dot
    async_copy: bool = False
    # Whether a kernel may start, and fetch its weights, before the one ahead of it has ended.
    dependent_launch: bool = False
    # The oldest CUDA or ROCm release that compiles for `arch`, and the first that no longer does.
    min_toolkit: str | None = None
    dropped_in_toolkit: str | None = None
