"""The one stream of events that a reply is, whichever dialect or terminal shows it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from luce.engine.requests import Finish, Update
from luce.models.tokenizer import Tokenizer
from luce.serve.stops import StopMatcher


@dataclass(frozen=True)
class Timings:
    """Under llama.cpp's names."""

    prompt_n: int
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    cache_n: int = 0
    draft_n: int = 0
    draft_n_accepted: int = 0

    @property
    def prompt_per_second(self) -> float:
        return 1e3 * self.prompt_n / self.prompt_ms if self.prompt_ms else 0.0

    @property
    def predicted_per_second(self) -> float:
        """The first token is left out, because the prompt's pass draws it."""
        return 1e3 * (self.predicted_n - 1) / self.predicted_ms if self.predicted_ms else 0.0


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Heartbeat:
    """Nothing has happened for a while, and the client should be told that the reply is still coming."""


@dataclass(frozen=True)
class End:
    finish: Finish
    timings: Timings


Event = Text | Heartbeat | End


class Transcriber:
    """Turns a request's updates into text and one End, the same however its tokens are grouped."""

    def __init__(self, tokenizer: Tokenizer, prompt_tokens: int, stops: Iterable[str]) -> None:
        self._decoder = tokenizer.decoder()
        self._matcher = StopMatcher(stops)
        self._prompt_tokens = prompt_tokens
        self._generated = 0

    def feed(self, update: Update) -> Iterator[Text | End]:
        matcher, finish, text = self._matcher, update.finish, ""
        for number, token in enumerate(update.tokens, 1):
            self._generated += 1
            if not (finish is Finish.STOP and number == len(update.tokens)):
                text += matcher.feed(self._decoder.push(token))
            if matcher.matched:
                break
        if finish:
            text += matcher.feed(self._decoder.flush()) + matcher.flush()
        if matcher.matched:
            finish = Finish.STOP
        if text:
            yield Text(text)
        if finish:
            counts = (self._prompt_tokens, update.prompt_ms, self._generated, update.predicted_ms)
            yield End(finish, Timings(*counts, draft_n=update.drafted, draft_n_accepted=update.accepted))
