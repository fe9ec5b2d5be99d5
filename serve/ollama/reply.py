"""Serializes a reply for Ollama's API. A stream is newline-delimited JSON, and each tool call arrives whole."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from pydantic_core import to_json

from luce.serve.chat.conversation import Json
from luce.serve.chat.json_text import arguments_of
from luce.serve.http.dialect import Writer, extras, logprob_object
from luce.serve.http.errors import ApiError
from luce.serve.model import Model
from luce.serve.ollama.context import Turn, encode_context
from luce.serve.output.events import Closed, Delta, End, Event, FinishReason, Kind, LogprobsDelta, Part, TokenLogprob


def error_object(error: ApiError) -> Json:
    return {"error": str(error)}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class OllamaWriter(Writer):
    MEDIA_TYPE = "application/x-ndjson"

    def __init__(self, model: Model) -> None:
        super().__init__(model, "")
        del self.head["id"]
        # The monotonic clock is the same in the worker, which makes the writer, and in the server.
        self._began = time.monotonic()
        self._pending_logprobs: list[TokenLogprob] = []
        self._calls = 0

    def response_body(self, end: End) -> Json:
        self._pending_logprobs = list(end.logprobs or ())
        content = self._content(end.joined(Kind.TEXT), end.joined(Kind.REASONING), self._call_objects(end.calls))
        return self._object(content) | self._totals(end)

    def empty_reply(self, done_reason: str) -> Json:
        return self._object(self._content()) | {"done": True, "done_reason": done_reason}

    def first_frames(self, prompt_tokens: int) -> bytes:
        return b""

    def frames(self, event: Event) -> Iterator[bytes]:
        match event:
            case LogprobsDelta(logprobs):
                self._pending_logprobs += logprobs
            case Delta(Part(kind=Kind.TEXT), text):
                yield _line(self._object(self._content(text)))
            case Delta(Part(kind=Kind.REASONING), text):
                yield _line(self._object(self._content(thinking=text)))
            case Closed(Part(kind=Kind.CALL) as call) if not call.is_truncated:
                yield _line(self._object(self._content(calls=self._call_objects([call]))))
            case End():
                yield _line(self._object(self._content()) | self._totals(event))

    def heartbeat(self) -> bytes:
        """Ollama's clients parse every line, so this is a chunk with no text."""
        return _line(self._object(self._content()))

    def error_frame(self, error: ApiError) -> bytes:
        return _line(error_object(error))

    @abstractmethod
    def _content(self, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json: ...

    def _object(self, content: Json) -> Json:
        pending, self._pending_logprobs = self._pending_logprobs, []
        logprobs = {"logprobs": list(map(logprob_object, pending))} if pending else {}
        return self.head | {"created_at": timestamp(time.time())} | content | {"done": False} | logprobs

    def _call_objects(self, calls: Sequence[Part]) -> list[Json]:
        objects = []
        for call in calls:
            if not call.is_truncated and isinstance(arguments := arguments_of(call.text), dict):
                function = {"index": self._calls, "name": call.name, "arguments": arguments}
                objects.append({"id": call.call_id, "function": function})
                self._calls += 1
        return objects

    def _totals(self, end: End) -> Json:
        """Durations are in nanoseconds. Clients divide by those of prefill and decode, so neither is ever 0."""
        prefill, decode = (max(1, round(ms * 1e6)) for ms in (end.timings.prompt_ms, end.timings.predicted_ms))
        total = max(prefill + decode, round((time.monotonic() - self._began) * 1e9))
        return extras(end) | {
            "done": True,
            "done_reason": "length" if end.finish_reason is FinishReason.LENGTH else "stop",
            "total_duration": total,
            "load_duration": total - prefill - decode,
            "prompt_eval_count": end.usage.prompt,
            "prompt_eval_cached_count": end.usage.cached,
            "prompt_eval_duration": prefill,
            "eval_count": end.usage.completion,
            "eval_duration": decode,
        }


class ChatWriter(OllamaWriter):
    def _content(self, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
        optional = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": text} | optional}


class GenerateWriter(OllamaWriter):
    """If there are `turns`, the reply's `context` holds them and the answer."""

    def __init__(self, model: Model, turns: Sequence[Turn] = ()) -> None:
        super().__init__(model)
        self._turns = turns

    def _content(self, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
        return {"response": text} | ({"thinking": thinking} if thinking else {})

    def _totals(self, end: End) -> Json:
        if not self._turns:
            return super()._totals(end)
        return super()._totals(end) | {"context": encode_context([*self._turns, ("assistant", end.joined(Kind.TEXT))])}


def _line(data: Json) -> bytes:
    # The JSON is ASCII, because httpx splits lines at U+2028 and U+0085 too.
    return to_json(data, ensure_ascii=True, inf_nan_mode="null") + b"\n"
