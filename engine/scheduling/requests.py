"""The requests that the scheduler takes, and the updates that it reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from luce.engine.images.inputs import Image
from luce.engine.runtime.sampling import GREEDY, Sampling


@dataclass(frozen=True)
class Grammar:
    """A grammar in llguidance's Lark dialect. The prompt ends with `written`, which the grammar must match first."""

    lark: str
    written: str = ""
    # Whether a control token's spelling in `written` stands for that token.
    has_control_tokens: bool = False


@dataclass(frozen=True)
class Pause:
    """Where generation stops for the caller to intervene. A recurrent state cannot rewind, so it never runs past."""

    tokens: frozenset[int] = frozenset()
    # It also pauses after this many tokens, except once the token `unless` has been sampled.
    after: int | None = None
    unless: int | None = None


@dataclass(frozen=True)
class Request:
    """The prompt and `max_tokens` together must fit in the context."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = GREEDY
    stop_tokens: frozenset[int] = frozenset()
    # The lengths of this prompt's prefixes that later prompts are likely to share.
    snapshots: tuple[int, ...] = ()
    grammar: Grammar | None = None
    # Asks for each token's log-probability, and for this many alternatives.
    logprobs: int | None = None
    pause: Pause = Pause()
    # How many of the prompt's last tokens belong to the same reply, and so count for its penalties.
    continues: int = 0
    # For KVFlash: how many of the prompt's first tokens attention must always see.
    pinned: int = 0
    # For KVFlash: the question by which the prompt's pages are ranked.
    question: str = ""
    # If set, a finished request keeps its slot and its pages until it is cancelled or replaced.
    keeps_slot: bool = False
    # The key of the request that this one continues. That request ends, and this one takes its slot.
    replaces: int | None = None
    # No stop token is sampled until the reply has this many tokens, counting those that it `continues`.
    min_tokens: int = 0
    # Asks for the log-probability of each prompt token but the first, and for this many alternatives.
    prompt_logprobs: int | None = None
    # Every image of the prompt, in order. The prompt has a placeholder, of any id, for each of their tokens.
    images: tuple[Image, ...] = ()


class Finish(StrEnum):
    STOP = "stop"  # the last token is a stop token
    LENGTH = "length"
    PAUSED = "paused"
    BROKEN = "broken"  # its grammar was too complex to follow
    IMAGE_FAILED = "image_failed"  # an image could not be encoded or prefilled, for a reason that the log gives


class Logprobs(NamedTuple):
    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


class Update(NamedTuple):
    """A request's new tokens, and its times so far.

    `prompt_ms` covers restoring the cached prefix and prefilling the rest, up to sampling the first token.
    `predicted_ms` runs from that token on, and stands still while any request is being prefilled.
    """

    key: int
    tokens: list[int]
    finish: Finish | None
    prompt_ms: float
    predicted_ms: float
    # The draft tokens that have been verified so far, and how many of them were accepted.
    drafted: int = 0
    accepted: int = 0
    # The prompt tokens that came from a cache, and so needed no prefill.
    cached: int = 0
    # With `Request.prompt_logprobs`, the prompt's come before those of the first update's tokens.
    logprobs: Sequence[Logprobs] = ()
