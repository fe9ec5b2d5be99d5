"""Settings of the KV cache, and of the lossy methods for longer contexts: PFlash and KVFlash."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from luce.conf.schema.hardware import Amount, DeviceName, Fraction

Share = Annotated[float, Field(gt=0, le=1)]


class KvType(StrEnum):
    """The general KV cache types are ordered from the most precise to the least."""

    f16 = "f16"
    bf16 = "bf16"
    q8_0 = "q8_0"
    q4_0 = "q4_0"
    tq3_0 = "tq3_0"
    # The FP8 and FP4 rounding that DeepSeek V4's caches were trained with. No other cache has this type.
    fp8_fp4 = "fp8_fp4"


@dataclass
class KvConfig:
    # If unset, it is the most precise type with which `context` fits in memory.
    # If that is unset too, it is f16 if `auto_context` fits in that, and otherwise q8_0.
    type: KvType | None = None
    # These override `type` for the keys alone or the values alone.
    key_type: KvType | None = None
    value_type: KvType | None = None
    # The KV cache's capacity in tokens, shared by all running requests.
    # If unset, it is the most that fits, up to `auto_context`.
    context: PositiveInt | None = None
    auto_context: PositiveInt = 131072

    @property
    def types(self) -> tuple[KvType, KvType]:
        """The key type and the value type."""
        return self.key_type or self.type or KvType.f16, self.value_type or self.type or KvType.f16

    @property
    def label(self) -> str:
        return "/".join(dict.fromkeys(self.types))


class PflashMode(StrEnum):
    off = "off"
    auto = "auto"
    always = "always"


@dataclass
class PflashConfig:
    """PFlash compresses long messages to the passages that a small model, the scorer, finds relevant."""

    mode: PflashMode = PflashMode.off
    # With `auto`, a prompt of fewer tokens than this is not compressed.
    threshold: PositiveInt = 32000
    # The fraction of the compressible text that is kept.
    # `curve` replaces it with fractions by prompt length, which are interpolated linearly.
    keep: Share = 0.25
    curve: dict[PositiveInt, Share] = field(default_factory=dict)
    # The last `question_tokens` of the last message are never compressed, nor is a message shorter than `min_tokens`.
    question_tokens: PositiveInt = 256
    min_tokens: PositiveInt = 512
    # The scorer, in any form that `model=` takes. If unset, it is `model.scorer`.
    scorer: str | None = None
    # The scorer's device, such as cpu or cuda:1. If unset, it is the model's device.
    device: DeviceName | None = None
    # The fraction of the scorer's attention layers that run.
    layers: Share = 0.75
    # The tokens that the scorer prefills at a time, and how many of the question's last tokens serve as queries.
    window: Annotated[int, Field(ge=256, le=65536, multiple_of=64)] = 4096
    queries: Annotated[int, Field(ge=1, le=64)] = 16
    # The threshold of the scorer's block-sparse attention, where 0 gives dense attention.
    # A key block is skipped if its estimated attention is below this fraction of the best block's.
    alpha: Fraction = 0.12


class KvFlashPolicy(StrEnum):
    recency = "recency"
    relevance = "relevance"


@dataclass
class KvFlashConfig:
    """KVFlash attends to a bounded pool of each request's KV cache, and offloads the rest to host memory."""

    # The size of the pool in tokens. 0 turns KVFlash off.
    pool: Annotated[NonNegativeInt, Field(multiple_of=64)] = 0
    # How the pool's tokens are chosen. `relevance` ranks them with PFlash's scorer.
    policy: KvFlashPolicy = KvFlashPolicy.relevance
    # The device's KV cache holds this many pools.
    pools: PositiveInt = 2
    # Host memory for the KV cache of finished long requests, so that the next turn of a conversation can resume.
    ram_gb: Amount = 16

    def __post_init__(self) -> None:
        if 0 < self.pool < 1024:
            raise ValueError(f"kvflash.pool={self.pool} is too small; set it to 1024 or more, or to 0 for no pool")
