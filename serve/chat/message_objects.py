"""Turns messages and tools into the objects that a chat template reads. Templates differ in what they read."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from luce.serve.chat.conversation import Call, Json, Message, Tool
from luce.serve.chat.json_text import as_json
from luce.serve.parsing.calls import CALL_ID_CHARACTERS, CallFormat

# "content" stands for a chunk of the type `thinking` in a list of content, as Mistral's templates take it.
ReasoningKey = Literal["reasoning_content", "thinking", "content"]


@dataclass(frozen=True)
class MessageStyle:
    reasoning_key: ReasoningKey = "reasoning_content"
    # Whether the text beside a call must join the reasoning. Harmony's template rejects both, and Glimmer's drops it.
    text_joins_reasoning: bool = False
    # Ministral's template rejects an assistant message that has neither text nor calls.
    rejects_empty_answer: bool = False
    # Phi-4-mini's template takes the tools as JSON text in the system message.
    tools_in_system: bool = False
    # SmolVLM's first template reads only a list of parts, and renders a string as nothing.
    text_as_parts: bool = False


def message_objects(
    messages: Sequence[Message], call_format: CallFormat | None, style: MessageStyle, tools: Sequence[Json] | None
) -> list[Json]:
    objects = [message_object(message, call_format, style) for message in messages]
    if not (tools and style.tools_in_system):
        return objects
    if objects[0]["role"] != "system":
        objects.insert(0, message_object(Message("system"), call_format))
    objects[0]["tools"] = as_json([tool["function"] for tool in tools])
    return objects


def message_object(message: Message, call_format: CallFormat | None, style: MessageStyle | None = None) -> Json:
    fields: Json = {"role": message.role, "content": message.text}
    if message.role == "assistant":
        fields |= _answer_fields(message, style or MessageStyle())
    if style and style.text_as_parts:
        fields["content"] = [{"type": "text", "text": message.text}]
    if message.calls:
        fields["tool_calls"] = [_call_object(call, call_format) for call in message.calls]
    if message.role == "tool":
        fields["tool_call_id"] = _rendered_id(message.call_id, call_format)
        if message.name:
            fields["name"] = message.name
    return fields


def tool_object(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _answer_fields(message: Message, style: MessageStyle) -> Json:
    if message.calls and style.text_joins_reasoning:
        message = replace(message, text="", reasoning="\n\n".join(filter(None, (message.reasoning, message.text))))
    is_empty = not (message.text or message.calls)
    text = " " if is_empty and style.rejects_empty_answer else message.text
    # Without `reasoning_content`, even an empty one, templates look for reasoning inside the content.
    fields: Json = {"content": text, "reasoning_content": message.reasoning}
    if message.reasoning and style.reasoning_key == "content":
        fields["content"] = [{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": text}]
    elif message.reasoning:
        fields[style.reasoning_key] = message.reasoning
    return fields


def _call_object(call: Call, call_format: CallFormat | None) -> Json:
    arguments = call.arguments
    if isinstance(arguments, str) and not (call_format and call_format.renders_raw_arguments):
        arguments = {"arguments": arguments}
    function = {"name": call.name, "arguments": arguments}
    return {"id": _rendered_id(call.id, call_format), "type": "function", "function": function}


def _rendered_id(call_id: str, call_format: CallFormat | None) -> str:
    """Mistral's templates reject an id that is not nine letters and digits, so a client's id is hashed to that."""
    if not (call_format and call_format.writes_ids):
        return call_id
    return hashlib.sha256(call_id.encode(errors="surrogatepass")).hexdigest()[:CALL_ID_CHARACTERS]
