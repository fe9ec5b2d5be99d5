"""A reply's events in OpenAI's shapes, as a stream of frames or folded into one object."""

import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any

from pydantic_core import to_json

from luce.engine.process import EngineDown
from luce.serve.errors import ApiError, as_api_error
from luce.serve.events import End, Heartbeat, Text
from luce.serve.model import Model
from luce.serve.reply import Reply

Json = dict[str, Any]


def error_object(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class CompletionWriter:
    ID_PREFIX = "cmpl"
    WHOLE = CHUNK = "text_completion"

    def __init__(self, model: Model, reply: Reply) -> None:
        self._reply = reply
        self._head: Json = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model.name,
        }
        if model.synthetic:
            self._head["synthetic_weights"] = True

    async def whole(self) -> Json:
        text, end = await self._reply.folded()
        choices = [_choice(self._whole_text(text), end)]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": _usage(end), "timings": _timings(end)}

    async def frames(self, *, include_usage: bool) -> AsyncIterator[bytes]:
        head = self._head | {"object": self.CHUNK}
        if opening := self._opening():
            yield _frame(head | {"choices": [_choice(opening)]})
        try:
            async for event in self._reply.events():
                match event:
                    case Text(text):
                        yield _frame(head | {"choices": [_choice(self._piece(text))]})
                    case Heartbeat():
                        yield b": waiting\n\n"
                    case End():
                        last = head | {"timings": _timings(event)}
                        yield _frame(last | {"choices": [_choice(self._piece(""), event)]})
                        if include_usage:
                            yield _frame(last | {"choices": [], "usage": _usage(event)})
                        yield b"data: [DONE]\n\n"
        except EngineDown as error:
            yield _frame(error_object(as_api_error(error)))

    def _opening(self) -> Json | None:
        return None

    def _piece(self, text: str) -> Json:
        return {"text": text}

    def _whole_text(self, text: str) -> Json:
        return {"text": text}


class ChatWriter(CompletionWriter):
    ID_PREFIX = "chatcmpl"
    WHOLE, CHUNK = "chat.completion", "chat.completion.chunk"

    def _opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _piece(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}


def _choice(content: Json, end: End | None = None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": end.finish.value if end else None}


def _usage(end: End) -> Json:
    timings = end.timings
    prompt = timings.cache_n + timings.prompt_n
    return {
        "prompt_tokens": prompt,
        "completion_tokens": timings.predicted_n,
        "total_tokens": prompt + timings.predicted_n,
        "prompt_tokens_details": {"cached_tokens": timings.cache_n},
    }


def _timings(end: End) -> Json:
    timings = end.timings
    rates = {"prompt_per_second": timings.prompt_per_second, "predicted_per_second": timings.predicted_per_second}
    return asdict(timings) | rates


def _frame(data: Json) -> bytes:
    # ASCII, because some clients split lines at U+2028 and U+0085 too.
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"
