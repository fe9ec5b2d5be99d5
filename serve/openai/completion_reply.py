"""Serializes a reply for OpenAI's Completions API. Chat Completions builds on this."""

import codecs
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from luce.serve.chat.conversation import Json
from luce.serve.http.dialect import Writer, extras, frame
from luce.serve.http.errors import ApiError
from luce.serve.model import Model
from luce.serve.output.events import Delta, End, Event, FinishReason, Kind, LogprobsDelta, TokenLogprob

_FINISH_REASONS = {
    FinishReason.TURN: "stop",
    FinishReason.STOP_STRING: "stop",
    FinishReason.CALLS: "tool_calls",
    FinishReason.LENGTH: "length",
}
_ERROR_TYPES = {429: "rate_limit_error"}
_CONTINUATION_BYTES = range(0x80, 0xC0)


def error_object(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


@dataclass(frozen=True)
class Echo:
    """The text that a choice repeats from its request, before the reply."""

    text: str = ""
    # How many of the choice's logprobs belong to this text.
    tokens: int = 0
    # Whether the first of those is a BOS that the server added, and that is therefore not in the text.
    adds_bos: bool = False


@dataclass
class Choice:
    """One choice's progress through its logprobs and its text."""

    index: int
    echo: Echo
    # The logprobs that have not been sent, each with the character of the text in which its token starts.
    pending: list[tuple[TokenLogprob, int]] = field(default_factory=list)
    sent_characters: int = 0
    calls: int = 0
    _tokens: int = 0
    _characters: int = 0
    _partial_character: bytes = b""

    def add_logprobs(self, logprobs: Sequence[TokenLogprob]) -> None:
        for entry in logprobs:
            piece = entry.piece if entry.is_in_text and (self._tokens or not self.echo.adds_bos) else b""
            is_broken_off = self._tokens == self.echo.tokens or (piece and piece[0] not in _CONTINUATION_BYTES)
            if self._partial_character and is_broken_off:  # the text has U+FFFD in its place
                self._characters, self._partial_character = self._characters + 1, b""
            self.pending.append((entry, self._characters))
            data = self._partial_character + piece
            text, consumed = codecs.utf_8_decode(data, "replace", False)
            self._tokens, self._characters = self._tokens + 1, self._characters + len(text)
            self._partial_character = data[consumed:]

    def take_logprobs(self, *, only_sent: bool) -> list[tuple[TokenLogprob, int]]:
        """With `only_sent`, a token stays pending until the text that has been sent reaches it."""
        count = sum(offset < self.sent_characters for _, offset in self.pending) if only_sent else len(self.pending)
        taken, self.pending = self.pending[:count], self.pending[count:]
        return taken


class CompletionWriter(Writer):
    """`echoes` has an entry for each prompt, and each prompt has `choices` consecutive choices."""

    ID_PREFIX = "cmpl-"
    WHOLE = CHUNK = "text_completion"
    # Whether the text is exactly that of the tokens, so that each logprob can be sent with its text.
    ALIGNS_LOGPROBS = True

    def __init__(self, model: Model, *, streams_usage: bool, choices: int = 1, echoes: Sequence[Echo] = ()) -> None:
        super().__init__(model, self.ID_PREFIX)
        self.head |= {"object": self.CHUNK, "created": int(time.time())}
        self.head |= {"usage": None} if streams_usage else {}
        self._streams_usage, self._per_prompt = streams_usage, choices
        self._echoes = [echo for echo in echoes or [Echo()] for _ in range(choices)]
        self._streaming: dict[int, Choice] = {}
        self._ends: dict[int, End] = {}

    def response_body(self, end: End) -> Json:
        return self.choices_body([end])

    def choices_body(self, ends: Sequence[End]) -> Json:
        choices = []
        for index, end in enumerate(ends):
            choice = Choice(index, self._echoes[index])
            choice.add_logprobs(end.logprobs or ())
            choice.sent_characters = len(choice.echo.text) + len(end.joined(Kind.TEXT))
            choices.append(self._choice(choice, self._content(end, choice.echo.text), end, is_whole=True))
        return self.head | {"object": self.WHOLE, "choices": choices, "usage": self._usage(ends)} | extras(ends[0])

    def first_frames(self, prompt_tokens: int) -> bytes:
        return b""

    def frames(self, event: Event) -> Iterator[bytes]:
        return self.choice_frames(0, event)

    def choice_frames(self, index: int, event: Event) -> Iterator[bytes]:
        is_first = index not in self._streaming
        choice = self._streaming.setdefault(index, Choice(index, self._echoes[index]))
        if isinstance(event, LogprobsDelta):
            choice.add_logprobs(event.logprobs)
        if is_first and choice.echo.text:
            yield self._chunk(choice, self._text_delta(choice, choice.echo.text))
        if isinstance(event, End):
            yield from self._last_frames(choice, event)
        elif delta := self._delta(choice, event):
            yield self._chunk(choice, delta)

    def heartbeat(self) -> bytes:
        return b": waiting\n\n"

    def error_frame(self, error: ApiError) -> bytes:
        return frame(error_object(error))

    def _last_frames(self, choice: Choice, end: End) -> Iterator[bytes]:
        self._ends[choice.index] = end
        yield frame(self.head | extras(end) | {"choices": [self._choice(choice, self._empty_delta(), end)]})
        if len(self._ends) == len(self._echoes):
            ends = [self._ends[index] for index in range(len(self._ends))]
            if self._streams_usage:  # this chunk is opt-in, because it breaks clients that read choices[0]
                yield frame(self.head | extras(ends[0]) | {"choices": [], "usage": self._usage(ends)})
            yield b"data: [DONE]\n\n"

    def _chunk(self, choice: Choice, delta: Json) -> bytes:
        return frame(self.head | {"choices": [self._choice(choice, delta)]})

    def _choice(self, choice: Choice, content: Json, end: End | None = None, *, is_whole: bool = False) -> Json:
        """The tokens of a stop string are left out of the logprobs, as they are left out of the text."""
        may_be_cut = end is None or end.finish_reason is FinishReason.STOP_STRING
        logprobs = choice.take_logprobs(only_sent=self.ALIGNS_LOGPROBS and may_be_cut)
        has_logprobs = logprobs or (is_whole and end and end.logprobs is not None)
        return {
            "index": choice.index,
            **content,
            "logprobs": self._logprobs(logprobs) if has_logprobs else None,
            "finish_reason": end and _FINISH_REASONS[end.finish_reason],
        }

    def _logprobs(self, logprobs: Sequence[tuple[TokenLogprob, int]]) -> Json:
        return {
            "tokens": [_token_text(entry) for entry, _ in logprobs],
            "token_logprobs": [entry.logprob for entry, _ in logprobs],
            "top_logprobs": [None if entry.logprob is None else _by_text(entry) for entry, _ in logprobs],
            "text_offset": [offset for _, offset in logprobs],
        }

    def _delta(self, choice: Choice, event: Event) -> Json | None:
        return self._text_delta(choice, event.text) if isinstance(event, Delta) else None

    def _text_delta(self, choice: Choice, text: str) -> Json:
        choice.sent_characters += len(text)
        return {"text": text}

    def _empty_delta(self) -> Json:
        return {"text": ""}

    def _content(self, end: End, echoed: str) -> Json:
        return {"text": echoed + end.joined(Kind.TEXT)}

    def _usage(self, ends: Sequence[End]) -> Json:
        """A prompt counts once, however many choices it has."""
        prompts, replies = [end.usage for end in ends[:: self._per_prompt]], [end.usage for end in ends]
        prompt, completion = sum(usage.prompt for usage in prompts), sum(usage.completion for usage in replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning for usage in replies)},
        }


def _token_text(entry: TokenLogprob) -> str:
    """A token that is not whole UTF-8 is spelt as its bytes, as OpenAI does."""
    try:
        return entry.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.piece)


def _by_text(entry: TokenLogprob) -> dict[str, float | None]:
    """Returns the top logprobs by token text, the most likely first. The token itself is always included."""
    found: dict[str, float | None] = {}
    for other in entry.top_logprobs:
        found.setdefault(_token_text(other), other.logprob)
    return found | {_token_text(entry): entry.logprob}
