"""What the scheduler is asked for, and what it reports."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from luce.engine.sampling import GREEDY, Sampling


@dataclass(frozen=True)
class Request:
    """The prompt and `max_tokens` together must fit in the cache."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = GREEDY
    stop_tokens: frozenset[int] = frozenset()


class Finish(StrEnum):
    STOP = "stop"  # the last token is a stop token
    LENGTH = "length"


class Update(NamedTuple):
    """A request's new tokens, and its times so far.

    `prompt_ms` is spent in the passes that read its prompt, the last of which draws the first token.
    `predicted_ms` runs from that token on, and stands still while any prompt is being read.
    """

    key: int
    tokens: list[int]
    finish: Finish | None
    prompt_ms: float
    predicted_ms: float
    # Tokens proposed for it so far, and how many of them the model confirmed.
    drafted: int = 0
    accepted: int = 0
