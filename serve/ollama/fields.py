"""The request fields that /api/chat and /api/generate share."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, NoReturn

from pydantic import AfterValidator, BeforeValidator, StrictBool, model_validator

from luce.errors import LuceError
from luce.serve.chat.content import ContentPart
from luce.serve.chat.conversation import Json, ResponseFormat, Thinking
from luce.serve.http.dialect import DialectBody
from luce.serve.http.errors import unsupported
from luce.serve.http.fields import TopLogprobs
from luce.serve.model import Model, Options

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_TERM = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(rf"[-+]?(?:{_TERM.pattern})+")
_MAX_DURATION_CHARACTERS = 64
# A longer `keep_alive` means for ever. Go's durations end at 292 years, and a date cannot be much further off.
_MAX_KEEP_ALIVE_SECONDS = 100 * 365 * 86400


def _seconds(duration: object) -> object:
    """Parses a duration in Go's syntax, such as `1h30m`. A bare number is in seconds."""
    if not isinstance(duration, str):
        return duration
    text = duration.strip()
    if len(text) <= _MAX_DURATION_CHARACTERS and _DURATION.fullmatch(text):
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _TERM.findall(text))
        return -seconds if text.startswith("-") else seconds
    try:
        return float(text) if text else None
    except ValueError:
        raise ValueError("give seconds, or a duration such as 5m or 1h30m") from None


def _finite(seconds: float | None) -> float | None:
    return -1.0 if seconds is not None and seconds > _MAX_KEEP_ALIVE_SECONDS else seconds


KeepAlive = Annotated[float | None, BeforeValidator(_seconds), AfterValidator(_finite)]


class EmptyRequest(LuceError):
    """The request has no prompt, which in Ollama's API asks only to load its model, or to unload it."""

    def __init__(self, model: str | None, keep_alive: float | None) -> None:
        super().__init__(model, keep_alive)
        self.model, self.keep_alive = model, keep_alive


class OllamaBody(DialectBody):
    """`num_ctx` and the other options of Ollama's runner are ignored, because the server's settings decide those."""

    model: str | None = None
    stream: bool | None = True
    format: Literal["", "json"] | Json | None = None
    think: StrictBool | str | None = None
    keep_alive: KeepAlive = None
    num_predict: int | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_options_at_top_level(cls, body: Any) -> Any:
        """The sampling parameters in `options` have llama.cpp's names, which every dialect reads at the top level."""
        if not isinstance(body, dict):
            return body
        if not isinstance(options := body.get("options") or {}, dict):
            raise ValueError("`options` must be an object")
        return {name: value for name, value in [*options.items(), *body.items()] if value is not None}

    def options(self) -> Options:
        """A `num_predict` of 0 or less sets no limit."""
        max_tokens = self.num_predict if (self.num_predict or 0) > 0 else None
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return replace(self.options_with(max_tokens, None, logprobs), keep_alive=self.keep_alive)

    def requested_thinking(self) -> Thinking:
        if isinstance(self.think, bool):
            return Thinking(self.think)
        if effort := (self.think or "").lower():
            return Thinking(False) if effort in ("none", "false") else Thinking(True, effort=effort)
        return super().requested_thinking()

    def requested_format(self) -> ResponseFormat | None:
        if self.format is None or self.format == "":
            return super().requested_format()
        return ResponseFormat(self.format if isinstance(self.format, dict) else {"type": "object"}, "format")

    def only_load(self) -> NoReturn:
        raise EmptyRequest(self.model, self.keep_alive)


def refuse_images(images: list[str] | None, param: str, model: Model) -> None:
    if images and model.why_text_only:
        raise unsupported(param, model.why_text_only)


def image_parts(images: list[str] | None) -> list[ContentPart]:
    return [ContentPart(type="image", image_url=image) for image in images or []]
