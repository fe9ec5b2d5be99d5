"""Writes a request in OpenAI's or Anthropic's format, and parses the frames of the streamed reply."""

from abc import ABC, abstractmethod
from itertools import groupby
from typing import Any

from luce.bench.remote.exchange import Question, RawCall, Reply
from luce.serve.chat.conversation import Call, Json, Message
from luce.serve.chat.json_text import as_json
from luce.serve.chat.message_objects import tool_object


class Dialect(ABC):
    route: str
    # The thinking-control fields that this API itself defines.
    own_fields: tuple[str, ...]

    def __init__(self) -> None:
        self.reply = Reply()
        self._calls: dict[object, RawCall] = {}

    @staticmethod
    @abstractmethod
    def headers(key: str | None) -> dict[str, str]: ...

    @abstractmethod
    def body(self, question: Question) -> Json: ...

    @abstractmethod
    def read(self, frame: Json) -> None:
        """Adds a frame to `reply`."""

    def _add(self, text: Any = None, reasoning: Any = None) -> None:
        self.reply.text += text or ""
        self.reply.reasoning += reasoning or ""
        self.reply.pieces += bool(text or reasoning)

    def _add_to_call(self, key: object, name: Any, arguments: Any) -> None:
        if key not in self._calls:
            self._calls[key] = RawCall()
            self.reply.calls.append(self._calls[key])
        call = self._calls[key]
        call.name = call.name or name or ""
        call.arguments += as_json(arguments) if isinstance(arguments, dict) else arguments or ""
        self.reply.pieces += 1

    def _count(self, **counts: Any) -> None:
        for name, count in counts.items():
            if count is not None:
                setattr(self.reply.usage, name, int(count))


class OpenAi(Dialect):
    route, own_fields = "chat/completions", ("reasoning_effort",)

    @staticmethod
    def headers(key: str | None) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def body(self, question: Question) -> Json:
        # OpenAI's reasoning models refuse the older name, and some other servers ignore the newer.
        limit_field = "max_completion_tokens" if question.strict else "max_tokens"
        return {
            "messages": [self._message(message) for message in question.messages],
            limit_field: question.max_tokens,
            "stream_options": {"include_usage": True},
            **({"tools": [tool_object(tool) for tool in question.tools]} if question.tools else {}),
        }

    def read(self, frame: Json) -> None:
        for choice in frame.get("choices") or ():
            delta = choice.get("delta") or {}
            self._add(
                delta.get("content") or delta.get("refusal"), delta.get("reasoning_content") or delta.get("reasoning")
            )
            for call in delta.get("tool_calls") or ():
                function = call.get("function") or {}
                self._add_to_call(call.get("index", call.get("id")), function.get("name"), function.get("arguments"))
            self.reply.finish = choice.get("finish_reason") or self.reply.finish
        usage = frame.get("usage") or {}
        self._count(
            prompt=usage.get("prompt_tokens"),
            cached=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            reply=usage.get("completion_tokens"),
            reasoning=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
        )

    def _message(self, message: Message) -> Json:
        written: Json = {"role": message.role, "content": message.text}
        if message.calls:
            written["tool_calls"] = [self._call(call) for call in message.calls]
        if message.role == "tool":
            written["tool_call_id"] = message.call_id
        return written

    def _call(self, call: Call) -> Json:
        arguments = call.arguments if isinstance(call.arguments, str) else as_json(call.arguments)
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


class Anthropic(Dialect):
    route, own_fields = "messages", ("thinking",)

    def __init__(self) -> None:
        super().__init__()
        self._usage: Json = {}

    @staticmethod
    def headers(key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})

    def body(self, question: Question) -> Json:
        system = "\n\n".join(message.text for message in question.messages if message.role == "system")
        dialogue = (message for message in question.messages if message.role != "system")
        # Tool results have the user's role, and all results of one turn go in one message.
        turns = groupby(dialogue, lambda message: "assistant" if message.role == "assistant" else "user")
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in question.tools
        ]
        return {
            "messages": [
                {"role": role, "content": [block for message in turn for block in self._blocks(message)]}
                for role, turn in turns
            ],
            "max_tokens": question.max_tokens,
            **({"system": system} if system else {}),
            **({"tools": tools} if tools else {}),
        }

    def read(self, frame: Json) -> None:
        block, delta = frame.get("content_block") or {}, frame.get("delta") or {}
        for part in (block, delta):
            self._add(part.get("text"), part.get("thinking"))
        if block.get("type") == "tool_use" or "partial_json" in delta:
            arguments = delta.get("partial_json") or block.get("input") or None
            self._add_to_call(frame.get("index"), block.get("name"), arguments)
        self.reply.finish = delta.get("stop_reason") or self.reply.finish
        # A count that a later frame omits keeps its value from an earlier frame.
        reported = frame.get("usage") or (frame.get("message") or {}).get("usage") or {}
        usage = self._usage = self._usage | {name: count for name, count in reported.items() if count is not None}
        cached, fresh = usage.get("cache_read_input_tokens"), usage.get("input_tokens")
        self._count(
            prompt=None if fresh is None else fresh + (cached or 0) + (usage.get("cache_creation_input_tokens") or 0),
            cached=cached,
            reply=usage.get("output_tokens"),
            reasoning=(usage.get("output_tokens_details") or {}).get("thinking_tokens"),
        )

    def _blocks(self, message: Message) -> list[Json]:
        if message.role == "tool":
            return [{"type": "tool_result", "tool_use_id": message.call_id, "content": message.text}]
        blocks: list[Json] = [{"type": "text", "text": message.text}] if message.text else []
        for call in message.calls:
            arguments = {"arguments": call.arguments} if isinstance(call.arguments, str) else call.arguments
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
        return blocks


DIALECTS: dict[str, type[Dialect]] = {"openai": OpenAi, "anthropic": Anthropic}
