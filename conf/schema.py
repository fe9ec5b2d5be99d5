"""Every setting of luce, with its type and default."""

from dataclasses import dataclass, field

from luce.conf.cpu_kernels import CpuKernels
from luce.conf.gpu_kernels import GpuKernels
from luce.conf.hardware_schema import HardwareConfig
from luce.conf.model_schema import ModelConfig


@dataclass
class KernelsConfig:
    cpu: CpuKernels = field(default_factory=CpuKernels)
    gpu: GpuKernels = field(default_factory=GpuKernels)


@dataclass
class BatchConfig:
    """The limits of one forward pass. They size a build's scratch memory, so they are compiled in."""

    # A longer prompt is read in chunks of this many tokens.
    rows: int = 1024
    # Rows whose logits one pass can give.
    outputs: int = 64
    # Rows of token trees that can await their commit, at most 128.
    tree_rows: int = 32


@dataclass
class KvConfig:
    type: str = "f16"
    # Tokens of cache, shared by all running requests. Unset, the most that fits, up to `auto_context`.
    context: int | None = None
    auto_context: int = 32768


@dataclass
class ToolchainConfig:
    """Paths; each is found automatically when unset."""

    cxx_compiler: str | None = None
    cuda_compiler: str | None = None
    hip_compiler: str | None = None
    hip_device_libs: str | None = None


@dataclass
class ServeConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    max_running: int = 8


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    kernels: KernelsConfig = field(default_factory=KernelsConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    kv: KvConfig = field(default_factory=KvConfig)
    toolchain: ToolchainConfig = field(default_factory=ToolchainConfig)
    serve: ServeConfig = field(default_factory=ServeConfig)
    profile: str | None = None
