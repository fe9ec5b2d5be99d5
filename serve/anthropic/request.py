"""The request body of /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from luce.serve.anthropic.reply import INVALID_JSON, MessagesWriter, reasoning_in
from luce.serve.chat.content import ContentPart, skip_tool, text_of, tool_of
from luce.serve.chat.conversation import Call, Json, Message, ReasoningPrefix, Tool, ToolChoice
from luce.serve.chat.json_text import as_json
from luce.serve.chat.prompts import Prompt
from luce.serve.http.dialect import DialectBody
from luce.serve.http.errors import ApiError
from luce.serve.http.fields import Body, Items, Name
from luce.serve.http.format_fields import OutputOptions
from luce.serve.http.image_parts import Content, attach_images
from luce.serve.images.sources import ImageSource
from luce.serve.model import Model, Options

_BETWEEN_BLOCKS = "\n\n"
_NON_TEXT_BLOCKS = ("thinking", "redacted_thinking", "tool_use", "tool_result")
_TOOL_CHANGES = {"tool_addition": "can now be used", "tool_removal": "can no longer be used"}


class MessagesTool(BaseModel):
    """A tool's definition, a reference to a tool, or the wrapper around a tool that a message defines."""

    type: str | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: Items[Json] | None = None
    strict: bool | None = None
    definition: "MessagesTool | None" = None

    def tool(self, param: str) -> Tool | None:
        if self.input_schema is None and self.type not in (None, "custom"):
            skip_tool(str(self.type))
            return None
        if self.name is None:
            raise ApiError(f"{param}.name: it is missing", param=f"{param}.name")
        examples = [f"Example input: {as_json(example)}" for example in self.input_examples or []]
        description = "\n".join(filter(None, [self.description, *examples]))
        return tool_of(self.name, description, self.input_schema, strict=self.strict)


class Source(BaseModel):
    """The source of a document block or an image block."""

    type: str = ""
    data: str = ""
    url: object = None
    content: "str | Items[Block] | None" = None


class Block(ContentPart):
    """A content block. This one model has the fields of every block type."""

    thinking: str = ""
    signature: str | None = None
    id: str = ""
    name: str = ""
    input: Json | None = None
    tool_use_id: str = ""
    content: "str | Items[Block] | Json | None" = None
    is_error: bool | None = None
    status: str | None = None
    tool_name: str = ""
    tool: MessagesTool | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None

    @property
    def is_media(self) -> bool:
        return self._document_text() is None if self.type == "document" else super().is_media

    def image_source(self) -> ImageSource:
        if not isinstance(self.source, Source):
            return super().image_source()
        return ImageSource(self.source.url if isinstance(self.source.url, str) else self.source.data)

    def nested_parts(self) -> Iterator[tuple[str, Sequence[ContentPart]]]:
        if isinstance(self.content, list):
            yield "content", self.content
        if isinstance(self.source, Source) and isinstance(self.source.content, list):
            yield "source.content", self.source.content

    def as_text(self) -> str:
        if self.type == "tool_reference":
            return f"The tool {self.tool_name} can now be used."
        if self.type in _TOOL_CHANGES:
            name = (self.tool.definition or self.tool).name if self.tool else self.name
            return f"The tool {name} {_TOOL_CHANGES[self.type]}."
        if self.type == "compaction":  # a summary that replaces the turns before it
            return self._inner_text()
        if self.type == "document" and (text := self._document_text()) is not None:
            return "\n".join(filter(None, (self.title, self.context, text)))
        if self.type == "search_result":
            address = self.source if isinstance(self.source, str) else None
            return "\n".join(filter(None, (self.title, address, self._inner_text())))
        return super().as_text()

    def reasoning(self) -> str:
        return self.thinking or reasoning_in(self.signature or "")

    def call(self) -> Call:
        arguments = self.input or {}
        raw = arguments.get(INVALID_JSON)
        return Call(self.id, self.name, raw if isinstance(raw, str) else arguments)

    def result(self, separator: str = "\n") -> Message:
        failed = self.is_error or self.status == "failed"
        return Message("tool", ("Error: " if failed else "") + self._inner_text(separator), call_id=self.tool_use_id)

    def _document_text(self) -> str | None:
        match self.source:
            case Source(type="text", data=data):
                return data
            case Source(type="content", content=content):
                return text_of(content)
        return None

    def _inner_text(self, separator: str = "\n") -> str:
        return as_json(self.content) if isinstance(self.content, dict) else text_of(self.content, separator)


class Turn(BaseModel):
    role: Literal["system", "user", "assistant"]
    # Only a system message has these two fields, and it may then have no content.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputOptions | None = None
    content: str | Items[Block] | None = Field(None, validate_default=True)

    @field_validator("content")
    @classmethod
    def _require_content(cls, content: object, info: ValidationInfo) -> object:
        if content is None and not info.data.get("output_config"):
            raise ValueError("it is missing")
        return content

    @property
    def parts(self) -> list[Block]:
        return [Block(text=self.content)] if isinstance(self.content, str) else self.content or []

    def blocks(self, *types: str) -> list[Block]:
        return [block for block in self.parts if block.type in types]

    def messages(self, separator: str = "\n") -> list[Message]:
        """`separator` joins the blocks of a tool result."""
        text_blocks = [block for block in self.parts if block.type not in _NON_TEXT_BLOCKS]
        if self.role == "assistant":
            reasoning = "".join(block.reasoning() for block in self.blocks("thinking"))
            calls = [block.call() for block in self.blocks("tool_use")]
            return [Message("assistant", text_of(text_blocks, ""), reasoning, calls)]
        results = [block.result(separator) for block in self.blocks("tool_result")]
        if results and not text_blocks:
            return results
        # A reminder beside tool results must not become a user message, or templates would drop the earlier reasoning.
        texts = [(block.text or "").lstrip() for block in text_blocks]
        is_reminder = results and all(text.startswith("<system-reminder>") for text in texts)
        return [*results, Message("system" if is_reminder else self.role, text_of(text_blocks, _BETWEEN_BLOCKS))]


class Choice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", self.name)
        return ToolChoice("required" if self.type == "any" else self.type, parallel=not self.disable_parallel_tool_use)


class MessagesBody(DialectBody):
    UNSUPPORTED = Body.UNSUPPORTED | {
        "mcp_servers": ([],),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "thread": ({"type": "create"},),
        "compaction": (),
    }
    REASONS = Body.REASONS | {"thread": "luce stores no threads; send the whole conversation in `messages`"}

    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: str | Items[Block] | None = None
    max_tokens: Annotated[int, Field(ge=-1)] | None = None
    tools: Items[MessagesTool] | None = None
    tool_choice: Choice | None = None
    requested_model: object = Field(None, alias="model")
    context_management: object = None

    def model_post_init(self, _: object, /) -> None:
        """A system message may set the effort, but not the format."""
        for turn in self.messages:
            if turn.output_config and turn.output_config.effort:
                config = self.output_config or OutputOptions()
                self.output_config = config.model_copy(update={"effort": turn.output_config.effort})

    def prompt(self, model: Model) -> Prompt:
        last_user = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        earlier = [turn for turn in self.messages[:last_user] if turn.clear_at != "next_user_message"]
        turns = [  # consecutive turns of one role are merged
            Turn(role=role, content=[block for turn in run for block in turn.parts])
            for role, run in groupby([*earlier, *self.messages[last_user:]], lambda turn: turn.role)
        ]
        last = turns[-1]
        question = len(self.messages) - 1 if last.role == "user" and not last.blocks("tool_result") else None
        contents = (
            Content(turn.content, f"messages[{index}].content", turn.role, index == question)
            for index, turn in enumerate(self.messages)
        )
        images = attach_images(model, [Content(self.system, "system", "system"), *contents])
        messages = [Message("system", text_of(self.system, _BETWEEN_BLOCKS))]
        messages += [message for turn in turns for message in turn.messages(model.part_separator)]
        begun = messages.pop() if last.role == "assistant" and not messages[-1].calls else Message("assistant")
        reasoning = ReasoningPrefix(begun.reasoning, is_open=not begun.text) if begun.reasoning else None
        choice = (self.tool_choice or Choice()).choice()
        return model.chat_prompt(self.conversation(messages, self._tools(), choice, begun.text, reasoning, images))

    def options(self) -> Options:
        return self.options_with(self.max_tokens, None)

    def writer(self, model: Model) -> MessagesWriter:
        writer = MessagesWriter(model, omits_reasoning=bool(self.thinking and self.thinking.display == "omitted"))
        # Claude Code sends `context_management`, and drops the earlier reasoning of replies that name another model.
        if self.context_management and isinstance(self.requested_model, str):
            writer.head["model"] = self.requested_model
        return writer

    def _tools(self) -> list[Tool]:
        given = {f"tools[{index}]": tool for index, tool in enumerate(self.tools or [])}
        for number, turn in enumerate(self.messages):
            for index, block in enumerate(turn.parts):
                if block.tool and block.tool.definition:
                    given[f"messages[{number}].content[{index}].tool.definition"] = block.tool.definition
        tools = filter(None, (tool.tool(param) for param, tool in given.items()))
        return list({tool.name: tool for tool in tools}.values())  # a later definition replaces an earlier one
