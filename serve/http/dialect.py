"""The interface of an API dialect: a request body that builds the prompt, and a writer that serializes the reply."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from pydantic_core import to_json

from luce.serve.chat.conversation import Json
from luce.serve.chat.prompts import Prompt
from luce.serve.http.errors import ApiError, unsupported
from luce.serve.http.fields import Body
from luce.serve.model import Model, Options
from luce.serve.output.events import End, Event, TokenLogprob


class Writer(ABC):
    """Serializes one reply.

    A non-streaming response is `response_body`.
    A stream is `first_frames`, followed by `frames` for each event.
    """

    MEDIA_TYPE = "text/event-stream"

    def __init__(self, model: Model, id_prefix: str) -> None:
        self.head: Json = {"id": new_id(id_prefix), "model": model.name}
        if model.synthetic:
            self.head["synthetic_weights"] = True

    @abstractmethod
    def response_body(self, end: End) -> Json: ...

    @abstractmethod
    def first_frames(self, prompt_tokens: int) -> bytes: ...

    @abstractmethod
    def frames(self, event: Event) -> Iterator[bytes]: ...

    def choices_body(self, ends: Sequence[End]) -> Json:
        """Only a dialect that allows several choices overrides this and `choice_frames`."""
        return self.response_body(*ends)

    def choice_frames(self, index: int, event: Event) -> Iterator[bytes]:
        return self.frames(event)

    @abstractmethod
    def heartbeat(self) -> bytes:
        """Returns a frame that resets the idle timeout of the dialect's clients."""

    @abstractmethod
    def error_frame(self, error: ApiError) -> bytes:
        """Returns the last frame of a stream that has failed."""


class DialectBody(Body, ABC):
    @abstractmethod
    def prompt(self, model: Model) -> Prompt: ...

    def prompts(self, model: Model) -> list[Prompt]:
        """Only /v1/completions takes more than one."""
        return [self._within_truncation(self.prompt(model))]

    def _within_truncation(self, prompt: Prompt) -> Prompt:
        if 0 < (self.truncate_prompt_tokens or 0) < len(prompt.tokens):
            raise unsupported("truncate_prompt_tokens", "cutting tokens would break the chat template; drop messages")
        return prompt

    @abstractmethod
    def options(self) -> Options: ...

    @abstractmethod
    def writer(self, model: Model) -> Writer: ...


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def frame(data: Json) -> bytes:
    # The JSON is ASCII, because some clients split lines at U+2028 and U+0085 too.
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"


def named_frame(data: Json) -> bytes:
    return f"event: {data['type']}\n".encode() + frame(data)


def logprob_object(entry: TokenLogprob, *, is_alternative: bool = False) -> Json:
    """Returns a token's logprob in the format of Chat Completions and Responses."""
    top_logprobs = [logprob_object(other, is_alternative=True) for other in entry.top_logprobs]
    described = {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.piece)}
    return described | ({} if is_alternative else {"top_logprobs": top_logprobs})


def extras(end: End) -> Json:
    """Returns the fields that luce adds to every dialect's response."""
    timings = end.timings
    rates = {"prompt_per_second": timings.prompt_per_second, "predicted_per_second": timings.predicted_per_second}
    return {"timings": vars(timings) | rates} | ({"reasoning_cut": True} if end.reasoning_cut else {})
