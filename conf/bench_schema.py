"""Settings of `luce bench`."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt


@dataclass
class BenchConfig:
    # The step sizes to time: tokens of one sequence, each with its logits and a sampled token.
    rows: Annotated[list[PositiveInt], Field(min_length=1)] = field(default_factory=lambda: [1, 4, 8, 16, 24, 32, 64])
    # Tokens of the prompt that is read, and timed, before the steps of each size.
    context: PositiveInt = 512
    # Sequences in every step, each with a prompt and `rows` of its own.
    users: PositiveInt = 1
    # Timed steps of each size, and the untimed ones before them.
    repeats: PositiveInt = 20
    warmup: NonNegativeInt = 3
    # The step sizes to break down by kernel. One above `batch.outputs` is timed as a chunk of a prompt.
    kernel_rows: list[PositiveInt] = field(default_factory=lambda: [1])
    # With a drafter, whole steps of speculation are timed too, and this many of their nodes are accepted by force.
    accepted: NonNegativeInt = 8
    # A llama.cpp source folder with a finished build, or the timer that luce built from one.
    llama_cpp: str | None = None
