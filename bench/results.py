"""The results of `luce bench speed`. `--json` prints a SpeedResult or a CasesResult, so field names are JSON keys."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from luce.bench.host import Host


class Bandwidth(BaseModel, frozen=True):
    gbs: float
    source: Literal["rated", "measured"]

    def floor_ms(self, nbytes: int) -> float:
        return nbytes / self.gbs / 1e6


class Traffic(BaseModel, frozen=True):
    """The bytes that a step must read at least once."""

    weights: int
    kv: int
    state: int

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.state


class Step(BaseModel, frozen=True):
    # The tokens per sequence in the step.
    rows: int
    # The length of each sequence halfway through the timed steps.
    context: int
    ms: float
    samples_ms: list[float]
    tokens_per_second: float
    read_bytes: Traffic
    gbs: float
    share_of_limit: float | None
    llama_cpp_ms: float | None


class Prefill(BaseModel, frozen=True):
    tokens: int
    tokens_per_second: float
    llama_cpp_tokens_per_second: float | None


class Speculation(BaseModel, frozen=True):
    """One speculative step for all users: drafting, tree building, verification and commit. Acceptance is forced."""

    draft: str
    nodes: int
    tokens: float
    temperature: float
    ms: float
    samples_ms: list[float]


class KernelTime(BaseModel, frozen=True):
    """All the calls that one step makes to a kernel. The floor is the time to read their weights."""

    name: str
    summary: str
    calls: int
    ms: float
    weight_bytes: int
    floor_ms: float | None


class Breakdown(BaseModel, frozen=True):
    # The tokens per sequence in the step.
    rows: int
    # The slowest kernel comes first.
    kernels: list[KernelTime]
    # The time to read the KV cache and the recurrent state, which no kernel's floor includes.
    cache_floor_ms: float | None


class Memory(BaseModel, frozen=True):
    planned_bytes: dict[str, int]
    # The drop in the GPU's free memory from before loading to after the steps. It is None if no driver reports it.
    used_bytes: int | None


class PartLayers(BaseModel, frozen=True):
    device: str
    layers: int


class Setup(BaseModel, frozen=True):
    """What was timed, and where."""

    version: Literal[1] = 1
    model: str
    random_weights: bool
    host: Host
    profile: str | None
    build: str
    kv_type: str
    load_seconds: float
    memory: Memory
    bandwidth: Bandwidth | None
    # For a model that is split by layers, its parts in pipeline order. `memory` is then the main device's.
    split: list[PartLayers] = []


class SpeedResult(Setup, frozen=True):
    users: int
    prefill: Prefill
    steps: list[Step]
    breakdowns: list[Breakdown]
    speculation: Speculation | None = None
    # The flags that gave llama.cpp the same placement of layers and experts.
    llama_cpp_flags: list[str] = []


@dataclass(frozen=True)
class Case:
    """One entry of `bench.only`. Its kind decides which of the four results it has."""

    name: str
    users: int
    context: int
    prefill: Prefill | None = None
    step: Step | None = None
    speculation: Speculation | None = None
    breakdown: Breakdown | None = None


class CasesResult(Setup, frozen=True):
    cases: list[Case]
