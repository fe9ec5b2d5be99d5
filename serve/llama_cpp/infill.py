"""The request and the reply of /infill, which llama.vim and llama.vscode call."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeInt, PrivateAttr

from luce.serve.chat.conversation import Json
from luce.serve.chat.fim import infill_prompt
from luce.serve.chat.prompts import Prompt
from luce.serve.http.dialect import DialectBody, Writer, extras, frame
from luce.serve.http.errors import ApiError
from luce.serve.http.fields import Items, MaxTokens
from luce.serve.model import Model, Options
from luce.serve.openai.completion_reply import error_object
from luce.serve.output.events import Delta, End, Event, FinishReason, Kind
from luce.serve.output.line_limits import LineLimits

_STOP_TYPES = {FinishReason.STOP_STRING: "word", FinishReason.LENGTH: "limit"}


class InfillWriter(Writer):
    """`fields` selects parts of the last object by their paths, such as `timings/prompt_n`. If empty, all are sent."""

    def __init__(self, model: Model, prompt: str, fields: Sequence[str], *, is_truncated: bool) -> None:
        super().__init__(model, "infill-")
        self._prompt, self._fields, self._is_truncated = prompt, fields, is_truncated

    def response_body(self, end: End) -> Json:
        return self._last_object(end, end.joined(Kind.TEXT))

    def first_frames(self, prompt_tokens: int) -> bytes:
        return b""

    def frames(self, event: Event) -> Iterator[bytes]:
        if isinstance(event, Delta):
            yield frame({"index": 0, "content": event.text, "stop": False})
        elif isinstance(event, End):
            yield frame(self._last_object(event, ""))

    def heartbeat(self) -> bytes:
        return b": waiting\n\n"

    def error_frame(self, error: ApiError) -> bytes:
        return frame(error_object(error))

    def _last_object(self, end: End, content: str) -> Json:
        timings = extras(end)["timings"]
        for phase in ("prompt", "predicted"):
            rate = timings[f"{phase}_per_second"]
            timings[f"{phase}_per_token_ms"] = 1e3 / rate if rate else 0.0
        whole = self.head | {
            "index": 0,
            "content": content,
            "stop": True,
            "stop_type": _STOP_TYPES.get(end.finish_reason, "eos"),
            "stopping_word": end.stop_string or "",
            "has_new_line": "\n" in end.joined(Kind.TEXT),
            "prompt": self._prompt,
            "truncated": self._is_truncated,
            "tokens_evaluated": end.usage.prompt,
            "tokens_predicted": end.usage.completion,
            # This counts what the KV cache holds after the reply. The prefix cache's hit is `timings.cache_n`.
            "tokens_cached": end.usage.prompt + max(0, end.usage.completion - 1),
            "timings": timings,
        }
        by_path = whole | {f"timings/{name}": value for name, value in timings.items()}
        return {path: by_path[path] for path in self._fields if path in by_path} if self._fields else whole


class ExtraFile(BaseModel):
    text: str
    filename: str = "tmp"


class InfillBody(DialectBody):
    UNSUPPORTED = DialectBody.UNSUPPORTED | {"n_probs": (0,)}
    REASONS = DialectBody.REASONS | {"n_probs": "use /v1/completions with `suffix` and `logprobs`"}

    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] | None = None
    line: str | None = Field(None, alias="prompt")
    max_tokens: MaxTokens | None = None
    n_indent: NonNegativeInt | None = None
    t_max_predict_ms: float | None = None
    response_fields: Annotated[Items[str], Field(max_length=64)] | None = None
    _tokens: list[int] = PrivateAttr(default_factory=list)
    _is_truncated: bool = PrivateAttr(default=False)

    def prompt(self, model: Model) -> Prompt:
        prompt, self._is_truncated = infill_prompt(
            model,
            prefix=self.input_prefix,
            line=self.line or "",
            suffix=self.input_suffix,
            files=[(file.filename, file.text) for file in self.input_extra or []],
            response_format=self.requested_format(),
        )
        self._tokens = prompt.tokens
        return prompt

    def options(self) -> Options:
        limits = LineLimits(self.n_indent or 0, self.t_max_predict_ms or 0.0)
        return replace(self.options_with(self.max_tokens, None), line_limits=limits)

    def writer(self, model: Model) -> InfillWriter:
        fields = self.response_fields or []
        prompt = model.tokenizer.decode(self._tokens, control=True) if not fields or "prompt" in fields else ""
        return InfillWriter(model, prompt, fields, is_truncated=self._is_truncated)
