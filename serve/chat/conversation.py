"""A chat request in a form that is independent of the API dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from luce.serve.images.processed import ProcessedImage

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    # This is the raw text if it is not a JSON object, as when a truncated call is sent back in the history.
    arguments: Json | str


@dataclass(frozen=True)
class Message:
    role: Role
    # An image is a marker in the text. See `Conversation.images`.
    text: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    # In a tool result, this is the id of the call that it answers.
    call_id: str = ""
    # In a tool result, this is the tool's name.
    name: str = ""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json
    # Whether a grammar constrains the arguments to `parameters`.
    strict: bool = False


@dataclass(frozen=True)
class ResponseFormat:
    """The JSON schema that the answer must match. `param` names the request field that gave it, for error messages."""

    schema: Json
    param: str
    # A grammar in llguidance's Lark dialect, which takes the place of the schema.
    lark: str | None = None


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    # With "required", this may name the one tool to call.
    name: str | None = None
    parallel: bool = True
    # The names of the tools that may be called, if not all. The others stay in the prompt.
    allowed: frozenset[str] | None = None


@dataclass(frozen=True)
class Thinking:
    """The request's reasoning options. The model's config decides each option that is None."""

    enabled: bool | None = None
    budget: int | None = None
    effort: str | None = None


@dataclass(frozen=True)
class ReasoningPrefix:
    """The reasoning of the reply that the model continues. If it is open, the model goes on reasoning."""

    text: str
    is_open: bool


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    # The start of the answer, for the model to continue.
    prefix: str = ""
    # Extra variables for the chat template, from `chat_template_kwargs`.
    variables: Mapping[str, Any] = field(default_factory=dict)
    response_format: ResponseFormat | None = None
    reasoning_prefix: ReasoningPrefix | None = None
    # The images, by their markers in the messages' texts.
    images: Mapping[str, ProcessedImage] = field(default_factory=dict)

    @property
    def callable_tools(self) -> list[Tool]:
        choice = self.tool_choice
        names = choice.allowed if choice.name is None else {choice.name}
        return [tool for tool in self.tools if choice.mode != "none" and (names is None or tool.name in names)]
