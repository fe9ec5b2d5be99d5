"""The request body of /v1/responses. The server stores no responses, so each request carries its whole history."""

from functools import cached_property
from itertools import groupby
from typing import Annotated, Literal

from pydantic import AliasPath, BaseModel, Field

from luce.serve.chat.content import ContentPart, log_once, text_of
from luce.serve.chat.conversation import Call, Json, Message, ToolChoice
from luce.serve.chat.json_text import arguments_of, as_json
from luce.serve.chat.prompts import Prompt
from luce.serve.http.dialect import DialectBody
from luce.serve.http.errors import unsupported
from luce.serve.http.fields import Body, Items, MaxTokens, TopLogprobs
from luce.serve.http.format_fields import OutputOptions
from luce.serve.http.image_parts import Content, attach_images, question_index
from luce.serve.http.thinking_fields import ReasoningOptions
from luce.serve.model import Model, Options
from luce.serve.openai.responses_reply import ResponsesWriter
from luce.serve.openai.responses_tools import (
    CUSTOM_PARAMETER,
    TOOL_TYPES,
    ChosenTool,
    DeclaredTool,
    ResponsesTool,
    flat_name,
    flatten_tools,
)

_NOT_STORED = "luce stores no responses; send the whole conversation in `input`"
_NO_REFERENCES = "luce stores no items for an item_reference; set `store: false`, so that the client sends them whole"
_RESULTS = ("function_call_output", "custom_tool_call_output")
_UPDATE = "configuration_update"


class InputItem(BaseModel):
    """An input item. This one model has the fields of every item type."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | Items[ContentPart] | None = None
    summary: Items[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str = ""
    output: str | Items[ContentPart] | Json | None = None
    tools: Items[ResponsesTool] | Json | None = None
    reasoning: ReasoningOptions | None = None
    text: OutputOptions | None = None

    @property
    def kind(self) -> str:
        """A message and an item reference may both omit their `type`."""
        return self.type or ("item_reference" if self.id and self.content is None else "message")

    @property
    def speaker(self) -> str:
        return self.role if self.kind == "message" else "tool" if self.kind in _RESULTS else "assistant"

    def message(self, separator: str = "\n") -> Message | None:
        match self.kind:
            case "message":
                role = "system" if self.role == "developer" else self.role
                return Message(role, text_of(self.content, "" if role == "assistant" else separator))
            case "reasoning":
                return Message("assistant", reasoning=text_of(self.content or self.summary))
            case "function_call":
                return self._calling(arguments_of(self.arguments))
            case "custom_tool_call":
                return self._calling({CUSTOM_PARAMETER: self.input})
            case result if result in _RESULTS:
                text = as_json(self.output) if isinstance(self.output, dict) else text_of(self.output, separator)
                return Message("tool", text, call_id=self.call_id or "", name=self.name or "")
            case "item_reference":
                raise unsupported("input", _NO_REFERENCES)
            case "compaction_trigger":
                raise unsupported("input", "luce compacts no history; ask the model for a summary instead")
            case update if update == _UPDATE and self.tools:
                raise unsupported("input", f"a {_UPDATE} cannot change the tools here; change `tools` itself")
            case other if other not in ("additional_tools", _UPDATE):
                log_once("An item of type {} was left out of a prompt.", other)
        return None

    def _calling(self, arguments: Json | str) -> Message:
        name = flat_name(self.name or "", self.namespace)
        return Message("assistant", calls=[Call(self.call_id or "", name, arguments)])


class ResponsesBody(DialectBody):
    UNSUPPORTED = Body.UNSUPPORTED | {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
    }
    REASONS = Body.REASONS | dict.fromkeys(("previous_response_id", "conversation", "background"), _NOT_STORED)

    input: str | Annotated[Items[InputItem], Field(min_length=1)]
    instructions: str | None = None
    tools: Items[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTool | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: MaxTokens | None = None
    top_logprobs: TopLogprobs | None = None
    include: Items[str] | None = None
    metadata: Json | None = None
    prewarm: bool | None = Field(None, validation_alias=AliasPath("prompt_cache_options", "prewarm"))

    def model_post_init(self, _: object, /) -> None:
        """A configuration update in the input overrides the request's own fields."""
        for item in self._items:
            if item.type == _UPDATE:
                self.reasoning, self.text = item.reasoning or self.reasoning, item.text or self.text

    def prompt(self, model: Model) -> Prompt:
        items = self._items
        question = question_index([item.speaker for item in items])
        contents = (
            Content(getattr(item, field), f"input[{index}].{field}", item.speaker, index == question)
            for index, item in enumerate(items)
            for field in ("content", "output")
        )
        images = attach_images(model, contents)
        given = (item.message(model.part_separator) for item in items)
        messages = [Message("system", self.instructions or ""), *filter(None, given)]
        tools = [declared.tool for declared in self._declared_tools.values()]
        return model.chat_prompt(self.conversation(_as_turns(messages), tools, self._choice(), images=images))

    def options(self) -> Options:
        wants_logprobs = "message.output_text.logprobs" in (self.include or [])
        max_tokens = 0 if self.prewarm else self.max_output_tokens
        return self.options_with(max_tokens, None, self.top_logprobs or (0 if wants_logprobs else None))

    def writer(self, model: Model) -> ResponsesWriter:
        choice = self.tool_choice or "auto"
        echoed = {
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tools": [tool.echoed() for tool in self.tools or [] if tool.type in TOOL_TYPES],
            **self.model_dump(include={"instructions", "metadata", "temperature", "top_p", "max_output_tokens"}),
        }
        return ResponsesWriter(model, self._declared_tools, echoed)

    @cached_property
    def _items(self) -> list[InputItem]:
        return [InputItem(content=self.input)] if isinstance(self.input, str) else self.input

    @cached_property
    def _declared_tools(self) -> dict[str, DeclaredTool]:
        lists = (item.tools for item in self._items if item.type == "additional_tools")
        added = [tool for tools in lists if isinstance(tools, list) for tool in tools]
        return {declared.tool.name: declared for declared in flatten_tools([*(self.tools or []), *added])}

    def _choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return ToolChoice(choice, parallel=parallel)
        if choice.type == "allowed_tools":
            names = frozenset(name for tool in choice.tools or [] for name in self._names_of(tool))
            return ToolChoice(choice.mode or "auto", parallel=parallel, allowed=names)
        if choice.type not in ("function", "custom") or choice.name is None:
            raise unsupported("tool_choice", "use auto, none, required, allowed_tools, or one function or custom tool")
        return ToolChoice("required", flat_name(choice.name, choice.namespace))

    def _names_of(self, allowed: ResponsesTool) -> list[str]:
        """Returns the flattened names of an allowed tool or namespace. A hosted tool has no name."""
        if allowed.type == "namespace":
            return [name for name, declared in self._declared_tools.items() if declared.namespace == allowed.name]
        return [flat_name(allowed.name or "", allowed.namespace)] if allowed.type in TOOL_TYPES else []


def _as_turns(messages: list[Message]) -> list[Message]:
    """Merges consecutive reasoning, text and call items, which were one reply, into one assistant message."""
    turns: list[Message] = []
    for is_reply, run in groupby(messages, lambda message: message.role == "assistant"):
        pieces = list(run)
        if is_reply:
            text, reasoning = "".join(piece.text for piece in pieces), "".join(piece.reasoning for piece in pieces)
            pieces = [Message("assistant", text, reasoning, [call for piece in pieces for call in piece.calls])]
        turns += pieces
    return turns
