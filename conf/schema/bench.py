"""Settings of `luce bench`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from luce.conf.schema.context import KvType, Share
from luce.conf.schema.images import ImageTokens
from luce.conf.schema.speed_case import SpeedCase

Seconds = Annotated[float, Field(ge=0.01, le=86400)]

Implementation = Literal["build", "weights_only", "gpu_rounding", "gpu_prefill"]


@dataclass
class RemoteBench:
    """These settings apply to a benchmark that sends requests to a server."""

    # If unset, `quality` grades this machine's newest `luce serve`, and `speed` times a build with no server.
    url: str | None = None
    api: Literal["openai", "anthropic"] = "openai"
    # The server's name for the model. If unset, the server must list exactly one.
    model: str | None = None
    # The environment variable that holds the API key. This keeps the key out of the shell's history and the results.
    key_variable: str | None = None
    # The max time without any data from the server, which includes the prefill.
    timeout_seconds: Seconds = 600.0
    # If unset, the server chooses the temperature.
    temperature: Annotated[float, Field(ge=0, le=100)] | None = 0.0
    thinking: Literal["off", "on", "default"] = "off"
    # With thinking on, each reply may be this much longer. Anthropic's API accepts no budget below 1024.
    thinking_tokens: Annotated[int, Field(ge=1024)] = 8192
    # Text appended to the question if the server ignores the request's thinking fields.
    # If unset, the model's family decides it.
    thinking_switch: str | None = None
    # For `speed`: the concurrency levels, the rounds at each level, and the max tokens of a reply.
    user_counts: Annotated[list[PositiveInt], Field(min_length=1)] = field(default_factory=lambda: [1, 2, 4, 8])
    rounds: PositiveInt = 3
    reply_tokens: Annotated[int, Field(ge=2)] = 128


@dataclass
class QualityBench:
    areas: Annotated[list[str], Field(min_length=1)] = field(default_factory=lambda: ["offline"])
    # The max cases per area. The seed samples them from a public data set, or generates them.
    cases: Annotated[int, Field(ge=1, le=100_000)] = 100
    seed: int = 0
    # For each area, a local file to read in place of its default cases.
    files: dict[str, str] = field(default_factory=dict)
    # The max tokens of an answer. If unset, each area has its own limit.
    max_tokens: PositiveInt | None = None
    # The number of concurrent requests.
    parallel: Annotated[int, Field(ge=1, le=64)] = 1
    # The approximate lengths of the long-context prompts, in tokens.
    lengths: Annotated[list[Annotated[int, Field(ge=256, le=2**20)]], Field(min_length=1)] = field(
        default_factory=lambda: [1024, 2048, 4096]
    )
    # Whether code that the model wrote may run on this machine, and its time and memory limits.
    run_code: bool = False
    code_seconds: Seconds = 10.0
    code_mib: Annotated[int, Field(ge=64, le=2**20)] = 1024
    # The name of the run. If unset, the name is the start time.
    name: str | None = None
    # The baseline, run or result file that a report compares with.
    baseline: str | None = None


@dataclass
class LossBench:
    """These are the settings of `luce bench loss`. An empty list skips that part of the benchmark."""

    # The approximate length of each text.
    tokens: Annotated[int, Field(ge=256, le=2**17)] = 3072
    # The number of prose texts, and of code texts, for each entry of `facts` (the needles hidden in one text).
    cases: Annotated[int, Field(ge=1, le=1000)] = 10
    facts: list[Annotated[int, Field(ge=1, le=9)]] = field(default_factory=lambda: [1, 4])
    kv_types: list[KvType] = field(default_factory=lambda: [KvType.bf16, KvType.q8_0, KvType.q4_0, KvType.tq3_0])
    # The values of pflash.keep and of kvflash.pool to measure.
    keeps: list[Share] = field(default_factory=lambda: [0.1, 0.25, 0.5])
    pools: list[Annotated[int, Field(ge=1024, multiple_of=64)]] = field(default_factory=lambda: [1024])


@dataclass
class AccuracyBench:
    # The float model, in any form that `model=` takes. Unset, it is the model itself at `reference_quant`.
    reference: str | None = None
    # The file to download for the float model, or the type to import its checkpoint as.
    reference_quant: Literal["BF16", "F16", "F32"] = "BF16"
    tokens: Annotated[int, Field(ge=2, le=2**14)] = 1024
    # A UTF-8 file to evaluate on. Unset, the text is half prose and half code from the Python installation.
    text_file: str | None = None
    # What runs the quantized weights: luce's build, NumPy in fp32, and NumPy with the GPU's activation rounding.
    implementations: Annotated[list[Implementation], Field(min_length=1)] = field(
        default_factory=lambda: ["build", "weights_only", "gpu_rounding", "gpu_prefill"]
    )


@dataclass
class AcceptanceBench:
    # The number of prompts from each category: code, maths, prose and file edits.
    prompts: Annotated[int, Field(ge=1, le=12)] = 12
    # The maximum length of a reply.
    reply_tokens: Annotated[int, Field(ge=2)] = 256


@dataclass
class OffloadBench:
    # The decode steps to time.
    steps: PositiveInt = 256
    # The routers are skewed so that about this share of the routed tokens go to offloaded experts.
    miss_rate: Annotated[float, Field(ge=0, le=1)] = 0.05


@dataclass
class StreamingBench:
    """`bench.users` and `bench.rounds` apply too."""

    reply_tokens: PositiveInt = 256


@dataclass
class LongPromptsBench:
    # The prompt lengths to time.
    tokens: Annotated[list[Annotated[int, Field(ge=1, le=2**20)]], Field(min_length=1)] = field(
        default_factory=lambda: [4096]
    )
    reply_tokens: Annotated[int, Field(ge=2)] = 129


@dataclass
class ImagesBench:
    """`bench.rounds` and `bench.llama_cpp` apply too."""

    # The tokens of the image whose time to first token is measured.
    tokens: ImageTokens = 1024
    # This many images of `burst_tokens` each arrive at once while another user's reply is streamed.
    burst: Annotated[int, Field(ge=1, le=64)] = 4
    burst_tokens: ImageTokens = 4096


@dataclass
class BenchConfig(RemoteBench, QualityBench):
    loss: LossBench = field(default_factory=LossBench)
    # The tokens per sequence of the steps to time. Logits are computed and a token is sampled for each of them.
    tokens: Annotated[list[PositiveInt], Field(min_length=1)] = field(default_factory=lambda: [1, 4, 8, 16, 24, 32, 64])
    # The length of the prompt that is prefilled, and timed, before the steps of each size.
    context: PositiveInt = 512
    # The sequences in every step. Each has its own prompt and its own `tokens`.
    users: PositiveInt = 1
    # The timed steps of each size, and the warm-up steps before them.
    repeats: PositiveInt = 20
    warmup: NonNegativeInt = 3
    # The step sizes to profile kernel by kernel. A size above `batch.outputs` is timed as a prefill chunk.
    kernel_tokens: list[PositiveInt] = field(default_factory=lambda: [1])
    # With a drafter, speculative decoding steps are timed too, with this many draft tokens forced to be accepted.
    accepted: NonNegativeInt = 8
    # A llama.cpp source folder with a finished build, or the timing program that luce built from one.
    llama_cpp: str | None = None
    accuracy: AccuracyBench = field(default_factory=AccuracyBench)
    acceptance: AcceptanceBench = field(default_factory=AcceptanceBench)
    offload: OffloadBench = field(default_factory=OffloadBench)
    streaming: StreamingBench = field(default_factory=StreamingBench)
    long_prompts: LongPromptsBench = field(default_factory=LongPromptsBench)
    # If any are listed, `speed` times only these, in place of `tokens`, `context`, `users` and `kernel_tokens`.
    only: list[str] = field(default_factory=list)
    images: ImagesBench = field(default_factory=ImagesBench)

    def __post_init__(self) -> None:
        for case in self.only:
            SpeedCase.parse(case)
