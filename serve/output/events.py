"""A reply as a stream of events, which every API dialect and the terminal chat translate.

Parts never overlap: each part is Opened, grows by Deltas and is Closed. An End comes last, and holds all the parts.
"""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass(frozen=True)
class Part:
    kind: Kind
    # In a tool call, this is the arguments as JSON.
    text: str = ""
    call_id: str = ""
    name: str = ""
    # Whether the reply ended inside this part.
    is_truncated: bool = False

    @property
    def is_truncated_call(self) -> bool:
        """A writer must never present such a call as runnable."""
        return self.is_truncated and self.kind is Kind.CALL


class FinishReason(StrEnum):
    TURN = "turn"
    CALLS = "calls"
    STOP_STRING = "stop_string"
    LENGTH = "length"  # the reply reached the token limit or a line limit, or ended inside a tool call


@dataclass(frozen=True)
class Timings:
    """The engine's token counts and times, under llama.cpp's names: `prompt` is prefill, and `predicted` is decode."""

    prompt_n: int = 0
    prompt_ms: float = 0.0
    predicted_n: int = 0
    predicted_ms: float = 0.0
    cache_n: int = 0
    draft_n: int = 0
    draft_n_accepted: int = 0
    # These two are luce's own: the tokens that PFlash removed from the prompt, and the time that it took.
    dropped_n: int = 0
    compress_ms: float = 0.0

    @property
    def prompt_per_second(self) -> float:
        return 1e3 * self.prompt_n / self.prompt_ms if self.prompt_ms else 0.0

    @property
    def predicted_per_second(self) -> float:
        """The first token is left out, because prefill samples it."""
        return 1e3 * (self.predicted_n - 1) / self.predicted_ms if self.predicted_ms else 0.0


@dataclass(frozen=True)
class Usage:
    """Token counts. `prompt` includes `cached`. `completion` includes `reasoning` and the tokens that were forced."""

    prompt: int
    cached: int
    completion: int
    reasoning: int


@dataclass(frozen=True)
class TokenLogprob:
    """A token's bytes and logprob, with the most likely tokens at the same position."""

    piece: bytes
    # A prompt's first token has no logprob.
    logprob: float | None
    top_logprobs: tuple["TokenLogprob", ...] = ()
    # A control token and a stop token have a piece, but usually add nothing to the reply's text.
    is_in_text: bool = True

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


@dataclass(frozen=True)
class LogprobsDelta:
    """The logprobs of some of the answer's tokens. The text of those tokens follows in later events."""

    logprobs: tuple[TokenLogprob, ...]


@dataclass(frozen=True)
class Opened:
    part: Part  # its text is still empty


@dataclass(frozen=True)
class Delta:
    part: Part  # the same object as in the Opened event
    text: str


@dataclass(frozen=True)
class Closed:
    part: Part


@dataclass(frozen=True)
class End:
    finish_reason: FinishReason
    parts: tuple[Part, ...]
    usage: Usage
    timings: Timings
    stop_string: str | None = None
    # Whether the reasoning was closed by its budget, rather than by the model.
    reasoning_cut: bool = False
    # This is None unless the request asked for logprobs.
    logprobs: tuple[TokenLogprob, ...] | None = None
    # Whether the reply filled the context before it reached `max_tokens`.
    filled_context: bool = False

    def joined(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind is kind)

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind is Kind.CALL]


Event = LogprobsDelta | Opened | Delta | Closed | End
