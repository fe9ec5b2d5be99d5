"""Declares every setting of luce, with its type and default."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, PositiveInt

from luce.conf.schema.bench import BenchConfig
from luce.conf.schema.conflicts import Lacks, refuse_conflicts
from luce.conf.schema.context import KvConfig, KvFlashConfig, KvFlashPolicy, PflashConfig, PflashMode
from luce.conf.schema.cpu_kernels import CpuKernels
from luce.conf.schema.draft import DdtreeConfig, DraftConfig, DraftKind
from luce.conf.schema.experts import ExpertsConfig
from luce.conf.schema.gpu_kernels import GpuKernels
from luce.conf.schema.hardware import HardwareConfig
from luce.conf.schema.images import ImagesConfig
from luce.conf.schema.memory import MemoryConfig
from luce.conf.schema.model import ModelConfig
from luce.conf.schema.serve import PrefixCacheConfig, ServeConfig
from luce.conf.schema.split import SplitConfig
from luce.conf.schema.train import TrainConfig
from luce.conf.schema.tune import TuneConfig


@dataclass
class KernelsConfig:
    cpu: CpuKernels = field(default_factory=CpuKernels)
    gpu: GpuKernels = field(default_factory=GpuKernels)


@dataclass
class MegakernelConfig:
    """The Megakernel runs a whole step, plain or speculative, as one persistent GPU kernel."""

    enabled: bool = False
    # Passes of up to this many tokens run in the Megakernel. Larger ones run on the graph executor.
    max_tokens: Annotated[int, Field(ge=1, le=32)] = 8
    # Warps per thread block. Every op runs with the same number, so more warps leave each thread fewer registers.
    warps: Annotated[int, Field(ge=4, le=16)] = 8
    # Shared memory for the GEMMs' pipeline stages, capped by `hardware.shared_kib`.
    shared_kib: PositiveInt = 200
    # A thread block that waits this long for the others ends the pass with an error.
    timeout_ms: Annotated[int, Field(ge=0, le=3_600_000)] = 2000
    # This takes the place of `kernels.gpu.small_m.prefetch_in_flight_kib`, since here ops always overlap.
    prefetch_in_flight_kib: Annotated[int, Field(ge=0)] = 32


@dataclass
class BatchConfig:
    """These limits of one forward pass size a build's scratch memory, so they are compiled in."""

    # The max tokens in a pass. A longer prompt is prefilled in chunks of this size.
    tokens: Annotated[int, Field(ge=1, le=16384)] = 1024
    # The max tokens in a pass for which logits are computed.
    outputs: Annotated[int, Field(ge=1, le=16384)] = 64
    # The max tokens, over all sequences, of draft trees that are verified but not yet committed.
    tree_tokens: Annotated[int, Field(ge=1, le=128)] = 64


@dataclass
class ToolchainConfig:
    """Each of these paths is found automatically when it is unset."""

    cxx_compiler: str | None = None
    cuda_compiler: str | None = None
    hip_compiler: str | None = None
    hip_device_libs: str | None = None


@dataclass
class GenerateConfig:
    """These defaults apply to `luce run`, and to requests that do not set their own."""

    max_tokens: PositiveInt = 32768
    # If unset, each reply gets a random seed.
    seed: int | None = None


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    kernels: KernelsConfig = field(default_factory=KernelsConfig)
    megakernel: MegakernelConfig = field(default_factory=MegakernelConfig)
    draft: DraftConfig = field(default_factory=DraftConfig)
    ddtree: DdtreeConfig = field(default_factory=DdtreeConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    kv: KvConfig = field(default_factory=KvConfig)
    pflash: PflashConfig = field(default_factory=PflashConfig)
    kvflash: KvFlashConfig = field(default_factory=KvFlashConfig)
    experts: ExpertsConfig = field(default_factory=ExpertsConfig)
    toolchain: ToolchainConfig = field(default_factory=ToolchainConfig)
    serve: ServeConfig = field(default_factory=ServeConfig)
    prefix_cache: PrefixCacheConfig = field(default_factory=PrefixCacheConfig)
    generate: GenerateConfig = field(default_factory=GenerateConfig)
    bench: BenchConfig = field(default_factory=BenchConfig)
    tune: TuneConfig = field(default_factory=TuneConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    profile: str | None = None
    # The config chosen for each group, in a form that is valid from any working directory. `load_config` fills it in.
    choices: dict[str, str] = field(default_factory=dict)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    split: SplitConfig = field(default_factory=SplitConfig)
    images: ImagesConfig = field(default_factory=ImagesConfig)

    @property
    def needs_scorer(self) -> bool:
        ranks_by_relevance = self.kvflash.pool and self.kvflash.policy is KvFlashPolicy.relevance
        return bool(ranks_by_relevance) or self.pflash.mode is not PflashMode.off

    def __post_init__(self) -> None:
        refuse_conflicts(self, Lacks())
        if self.draft.kind is not DraftKind.none:
            # A pass must hold the largest draft tree, and the drafter's block.
            trained_block = self.draft.shapes.block if self.draft.kind is DraftKind.dflash else 1
            needed = max(self.ddtree.budget + 1, self.draft.block or trained_block)
            self.batch.tokens = max(self.batch.tokens, needed)
            self.batch.outputs = max(self.batch.outputs, needed)
            self.batch.tree_tokens = max(self.batch.tree_tokens, needed)
