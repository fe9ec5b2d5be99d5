"""The body of /v1/messages, and of its count_tokens."""

from itertools import groupby
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from luce.serve.anthropic.reply import INVALID_JSON, MessagesWriter, reasoning_in
from luce.serve.conversation import Call, Json, Message, Tool, ToolChoice
from luce.serve.dialect import DialectBody
from luce.serve.errors import ApiError
from luce.serve.fields import Body, ContentPart, Items, Name, Stops, refuse_media, skip_tool, text_of, tool_of
from luce.serve.model import Model, Options
from luce.serve.parsing.calls import as_json
from luce.serve.prompts import Prompt

_BETWEEN_BLOCKS = "\n\n"
_NOT_SPOKEN = ("thinking", "redacted_thinking", "tool_use", "tool_result")
_TOOL_CHANGES = {"tool_addition": "can now be used", "tool_removal": "can no longer be used"}


class Source(BaseModel):
    """Of a document or an image."""

    type: str = ""
    data: str = ""
    content: "str | Items[Block] | None" = None


class Block(ContentPart):
    """The fields of every type of block."""

    thinking: str = ""
    signature: str | None = None
    id: str = ""
    name: str = ""
    input: Json | None = None
    tool_use_id: str = ""
    content: "str | Items[Block] | Json | None" = None
    is_error: bool | None = None
    tool_name: str = ""
    tool: Json | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None

    @property
    def is_media(self) -> bool:
        return self._document_text() is None if self.type == "document" else super().is_media

    def shown(self) -> str:
        if self.type == "tool_reference":
            return f"The tool {self.tool_name} can now be used."
        if self.type in _TOOL_CHANGES:
            return f"The tool {(self.tool or {}).get('name', self.name)} {_TOOL_CHANGES[self.type]}."
        if self.type == "document" and (text := self._document_text()) is not None:
            return "\n".join(filter(None, (self.title, self.context, text)))
        if self.type == "search_result":
            address = self.source if isinstance(self.source, str) else None
            return "\n".join(filter(None, (self.title, address, self._inner_text())))
        return super().shown()

    def reasoning(self) -> str:
        return self.thinking or reasoning_in(self.signature or "")

    def call(self) -> Call:
        arguments = self.input or {}
        raw = arguments.get(INVALID_JSON)
        return Call(self.id, self.name, raw if isinstance(raw, str) else arguments)

    def result(self) -> Message:
        return Message("tool", ("Error: " if self.is_error else "") + self._inner_text(), call_id=self.tool_use_id)

    def _document_text(self) -> str | None:
        match self.source:
            case Source(type="text", data=data):
                return data
            case Source(type="content", content=content):
                return text_of(content)
        return None

    def _inner_text(self) -> str:
        return as_json(self.content) if isinstance(self.content, dict) else text_of(self.content)


class Turn(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str | Items[Block]

    @property
    def parts(self) -> list[Block]:
        return [Block(text=self.content)] if isinstance(self.content, str) else self.content

    def blocks(self, *types: str) -> list[Block]:
        return [block for block in self.parts if block.type in types]

    def messages(self) -> list[Message]:
        spoken = [block for block in self.parts if block.type not in _NOT_SPOKEN]
        if self.role == "assistant":
            reasoning = "".join(block.reasoning() for block in self.blocks("thinking"))
            calls = [block.call() for block in self.blocks("tool_use")]
            return [Message("assistant", text_of(spoken, ""), reasoning, calls)]
        results = [block.result() for block in self.blocks("tool_result")]
        if results and not spoken:
            return results
        # A reminder beside results is no new question. As one, it would make templates drop the reasoning so far.
        is_reminder = results and all((block.text or "").lstrip().startswith("<system-reminder>") for block in spoken)
        return [*results, Message("system" if is_reminder else self.role, text_of(spoken, _BETWEEN_BLOCKS))]


class MessagesTool(BaseModel):
    type: str | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class Choice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", self.name)
        return ToolChoice("required" if self.type == "any" else self.type, parallel=not self.disable_parallel_tool_use)


class MessagesBody(DialectBody):
    UNSUPPORTED = Body.UNSUPPORTED | {"mcp_servers": ([],), "logprobs": (False,), "top_logprobs": (0,)}

    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: str | Items[Block] | None = None
    max_tokens: NonNegativeInt | None = None
    stop_sequences: Stops | None = None
    tools: Items[MessagesTool] | None = None
    tool_choice: Choice | None = None

    def prompt(self, model: Model) -> Prompt:
        turns = [  # those of one role that adjoin are one
            Turn(role=role, content=[block for turn in run for block in turn.parts])
            for role, run in groupby(self.messages, lambda turn: turn.role)
        ]
        last = turns[-1]
        if last.role == "user" and not last.blocks("tool_result"):
            refuse_media(self.messages[-1].content, f"messages[{len(self.messages) - 1}].content")
        messages = [Message("system", text_of(self.system, _BETWEEN_BLOCKS))]
        messages += [message for turn in turns for message in turn.messages()]
        prefix = messages.pop().text if last.role == "assistant" and not messages[-1].calls else ""
        choice = (self.tool_choice or Choice()).choice()
        return model.chat_prompt(self.conversation(messages, self._tools(), choice, prefix))

    def options(self) -> Options:
        return self.options_with(self.max_tokens, self.stop_sequences)

    def writer(self, model: Model) -> MessagesWriter:
        return MessagesWriter(model, omits_reasoning=bool(self.thinking and self.thinking.display == "omitted"))

    def _tools(self) -> list[Tool]:
        tools = []
        for index, tool in enumerate(self.tools or []):
            if tool.input_schema is None and tool.type not in (None, "custom"):
                skip_tool(str(tool.type))
            elif tool.name is None:
                raise ApiError(f"tools[{index}].name: it is missing", param=f"tools[{index}].name")
            else:
                tools.append(tool_of(tool.name, tool.description, tool.input_schema, strict=tool.strict))
        return tools
