"""Serializes a reply for OpenAI's Responses API. Each part of the reply is one output item."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from luce.serve.chat.conversation import Json
from luce.serve.chat.json_text import json_object
from luce.serve.http.dialect import Writer, extras, logprob_object, named_frame
from luce.serve.http.errors import ApiError
from luce.serve.model import Model
from luce.serve.openai.responses_tools import CUSTOM_PARAMETER, DeclaredTool
from luce.serve.output.events import Closed, Delta, End, Event, FinishReason, Kind, LogprobsDelta, Opened, Part

_TEXT_TYPES = {Kind.REASONING: "reasoning_text", Kind.TEXT: "output_text"}
_ID_PREFIXES = {Kind.REASONING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}


class ResponsesWriter(Writer):
    def __init__(self, model: Model, tools: Mapping[str, DeclaredTool], echoed: Json) -> None:
        super().__init__(model, "resp_")
        self.head |= {"object": "response", "created_at": int(time.time()), "store": False, "truncation": "disabled"}
        self.head |= {"status": "in_progress", "error": None, "incomplete_details": None, **echoed}
        self._tools = tools
        self._sequence_number = -1
        self._closed: list[Part] = []
        # The open part, and the deltas of it that have been sent.
        self._open: Part | None = None
        self._sent: list[str] = []
        self._text_logprobs: list[Json] = []
        self._pending_logprobs: list[Json] = []

    def response_body(self, end: End) -> Json:
        usage = end.usage
        # A request that only warms the prefix cache generates nothing, and counts as complete.
        is_incomplete = end.finish_reason is FinishReason.LENGTH and usage.completion > 0
        output = [self._item(part, index) for index, part in enumerate(end.parts)]
        if end.logprobs is not None and (messages := [item for item in output if item["type"] == "message"]):
            messages[0]["content"][0]["logprobs"] = list(map(logprob_object, end.logprobs))
        outcome = {
            "status": "incomplete" if is_incomplete else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_incomplete else None,
            "completed_at": None if is_incomplete else int(time.time()),
            "output": output,
            "usage": {
                "input_tokens": usage.prompt,
                "output_tokens": usage.completion,
                "total_tokens": usage.prompt + usage.completion,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            },
        }
        return self.head | outcome | extras(end)

    def first_frames(self, prompt_tokens: int) -> bytes:
        return self._frame("created", response=self._partial_response()) + self.heartbeat()

    def heartbeat(self) -> bytes:
        """The heartbeat is a real event, because an SSE comment does not reset Codex's idle timeout."""
        return self._frame("in_progress", response=self._partial_response())

    def error_frame(self, error: ApiError) -> bytes:
        code = (error.code or "invalid_prompt") if error.status < 500 else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._frame("failed", response=self._partial_response("incomplete") | failed)

    def frames(self, event: Event) -> Iterator[bytes]:
        index = len(self._closed)
        match event:
            case LogprobsDelta(logprobs):
                self._pending_logprobs += map(logprob_object, logprobs)
            case Opened(part):
                self._open, self._sent = part, []
                item = self._item(part, index) | {"status": "in_progress"}
                item |= {} if part.kind is Kind.CALL else {"content": []}
                yield self._frame("output_item.added", output_index=index, item=item)
                if part.kind is not Kind.CALL:
                    yield self._item_frame("content_part.added", part, part=_content(part))
            case Delta(part, text) if part.kind is not Kind.CALL:
                deltas: list[Json] = []
                if part.kind is Kind.TEXT:
                    deltas, self._pending_logprobs = self._pending_logprobs, []
                self._text_logprobs += deltas
                self._sent.append(text)
                yield self._item_frame(f"{_TEXT_TYPES[part.kind]}.delta", part, delta=text, logprobs=deltas)
            case Delta(part, text) if not self._is_custom(part):
                self._sent.append(text)
                yield self._item_frame("function_call_arguments.delta", part, delta=text)
            case Closed(part):
                if not part.is_truncated_call:  # Codex runs every call that is announced as done
                    yield from self._done(part, index)
                self._closed.append(part)
                self._open = None
            case End():
                response = self.response_body(event)
                yield self._frame(response["status"], response=response)

    def _partial_response(self, open_status: str = "in_progress") -> Json:
        """The response must hold all the output so far, because OpenAI's JavaScript client replaces its own copy."""
        output = [self._item(part, index) for index, part in enumerate(self._closed)]
        if self._open:
            output.append(self._item(replace(self._open, text="".join(self._sent)), len(output)))
            output[-1]["status"] = open_status
        return self.head | {"output": output}

    def _done(self, part: Part, index: int) -> Iterator[bytes]:
        item = self._item(part, index)
        if part.kind is not Kind.CALL:
            [content] = item["content"]
            if part.kind is Kind.TEXT and (logprobs := self._text_logprobs + self._pending_logprobs):
                content["logprobs"], self._text_logprobs, self._pending_logprobs = logprobs, [], []
            name = f"{_TEXT_TYPES[part.kind]}.done"
            yield self._item_frame(name, part, text=part.text, logprobs=content.get("logprobs", []))
            yield self._item_frame("content_part.done", part, part=content)
        elif self._is_custom(part):
            yield self._item_frame("custom_tool_call_input.delta", part, delta=item["input"])
            yield self._item_frame("custom_tool_call_input.done", part, input=item["input"])
        else:
            yield self._item_frame("function_call_arguments.done", part, name=item["name"], arguments=part.text)
        yield self._frame("output_item.done", output_index=index, item=item)

    def _item(self, part: Part, index: int) -> Json:
        item: Json = {"id": self._item_id(part, index), "status": "incomplete" if part.is_truncated else "completed"}
        if part.kind is Kind.REASONING:
            return item | {"type": "reasoning", "summary": [], "content": [_content(part)]}
        if part.kind is Kind.TEXT:
            return item | {"type": "message", "role": "assistant", "content": [_content(part)]}
        tool = self._tools.get(part.name)
        item |= {"call_id": part.call_id, "name": tool.name if tool else part.name}
        if tool and tool.namespace:
            item["namespace"] = tool.namespace
        if self._is_custom(part):
            text = (json_object(part.text) or {}).get(CUSTOM_PARAMETER)
            return item | {"type": "custom_tool_call", "input": text if isinstance(text, str) else part.text}
        return item | {"type": "function_call", "arguments": part.text}

    def _is_custom(self, call: Part) -> bool:
        return call.name in self._tools and self._tools[call.name].is_custom

    def _item_id(self, part: Part, index: int) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self.head['id'].removeprefix('resp_')}{index}"

    def _item_frame(self, name: str, of: Part, /, **fields: Any) -> bytes:
        index = len(self._closed)
        place = {} if of.kind is Kind.CALL else {"content_index": 0}
        return self._frame(name, item_id=self._item_id(of, index), output_index=index, **place, **fields)

    def _frame(self, name: str, /, **fields: Any) -> bytes:
        self._sequence_number += 1
        return named_frame({"type": f"response.{name}", "sequence_number": self._sequence_number, **fields})


def _content(part: Part) -> Json:
    content = {"type": _TEXT_TYPES[part.kind], "text": part.text}
    return content | {"annotations": []} if part.kind is Kind.TEXT else content
