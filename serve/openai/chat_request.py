"""The request body of /v1/chat/completions."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from luce.serve.chat.content import ContentPart, skip_tool, text_of, tool_of
from luce.serve.chat.conversation import Call, Json, Message, ReasoningPrefix, Tool, ToolChoice
from luce.serve.chat.json_text import arguments_of
from luce.serve.chat.prompts import Prompt
from luce.serve.http.errors import ApiError, unsupported
from luce.serve.http.fields import Items, Name, TopLogprobs
from luce.serve.http.image_parts import Content, attach_images, question_index
from luce.serve.model import Model, Options
from luce.serve.openai.chat_reply import ChatWriter
from luce.serve.openai.completion_reply import Echo
from luce.serve.openai.completion_request import CompletionFields


class CalledFunction(BaseModel):
    name: str
    arguments: str | Json | None = None


class ToolCall(BaseModel):
    id: str | None = None
    function: CalledFunction

    def call(self) -> Call:
        return Call(self.id or "", self.function.name, arguments_of(self.function.arguments))


class ChatPart(ContentPart):
    """Mistral's clients send the reasoning back as a part of the content."""

    thinking: str | Items[ContentPart] | None = None


class ReasoningDetail(BaseModel):
    """OpenRouter's clients send the reasoning back as a list of these."""

    text: str | None = None


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[ChatPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_details: Items[ReasoningDetail] | None = None
    prefix: bool | None = None  # Mistral's form of `continue_final_message`
    tools: "Items[ChatTool] | None" = None  # SGLang lets a system message add tools

    def message(self, separator: str = "\n") -> Message:
        if self.role == "assistant":
            calls = [call.call() for call in self.tool_calls or []]
            parts = self.content if isinstance(self.content, list) else [ChatPart(text=self.content or "")]
            text = text_of([part for part in parts if part.type != "thinking"], "") or self.refusal or ""
            pieces = [text_of(part.thinking, "") for part in parts]
            pieces += [detail.text or "" for detail in self.reasoning_details or []]
            return Message(self.role, text, self.reasoning_content or self.reasoning or "".join(pieces), calls)
        role = "system" if self.role == "developer" else self.role
        name = self.name if role == "tool" else None
        return Message(role, text_of(self.content, separator), call_id=self.tool_call_id or "", name=name or "")


class Function(BaseModel):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ChatTool(BaseModel):
    type: str = "function"
    function: Function | None = None


def function_tools(given: list[ChatTool]) -> list[Tool]:
    tools = []
    for index, tool in enumerate(given):
        if function := tool.function:
            tools.append(tool_of(function.name, function.description, function.parameters, strict=function.strict))
        elif tool.type in ("function", "custom"):
            param = f"tools[{index}].function"
            raise ApiError(f"{param}: it is missing; describe each tool as a function", param=param)
        else:
            skip_tool(tool.type)
    return tools


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChatTool]


class ChosenTool(ChatTool):
    allowed_tools: AllowedTools | None = None


class ChatBody(CompletionFields):
    UNSUPPORTED = CompletionFields.UNSUPPORTED | {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
    }

    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    tools: Items[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required", "any"] | ChosenTool | None = None
    parallel_tool_calls: bool | None = None
    # llama.cpp also takes the name of the field to continue.
    continue_final_message: bool | Literal["content", "reasoning_content"] | None = None
    # llama.cpp's and SGLang's ways to leave the reasoning in the content.
    reasoning_format: str | None = None
    separate_reasoning: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None

    def options(self) -> Options:
        return self.options_with_logprobs(self.top_logprobs or (0 if self.logprobs else None))

    def prompt(self, model: Model) -> Prompt:
        question = question_index([message.role for message in self.messages])
        contents = (
            Content(message.content, f"messages[{index}].content", message.role, index == question)
            for index, message in enumerate(self.messages)
        )
        images = attach_images(model, contents)
        messages = [message.message(model.part_separator) for message in self.messages]
        begun, field = messages.pop() if self._continues else Message("assistant"), self.continue_final_message
        is_open = bool(begun.reasoning) and (field == "reasoning_content" or (field != "content" and not begun.text))
        reasoning = ReasoningPrefix(begun.reasoning, is_open) if begun.reasoning else None
        prefix = "" if is_open else begun.text
        return model.chat_prompt(self.conversation(messages, self._tools(), self._choice(), prefix, reasoning, images))

    def writer(self, model: Model) -> ChatWriter:
        last = self.messages[-1]
        echoed = last.message().text if self._continues and (self.echo or last.prefix) else ""
        is_inline = self.reasoning_format == "none" or self.separate_reasoning is False
        writer = ChatWriter(model, streams_usage=self.streams_usage, choices=self.choices, echoes=[Echo(echoed)])
        writer.inline_reasoning = model.capabilities.inline_tags if is_inline else None
        return writer

    @property
    def _continues(self) -> bool:
        return self.messages[-1].role == "assistant" and bool(self.continue_final_message or self.messages[-1].prefix)

    def _tools(self) -> list[Tool]:
        added = [tool for message in self.messages for tool in message.tools or []]
        return function_tools([*(self.tools or []), *added])

    def _choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return ToolChoice("required" if choice == "any" else choice, parallel=parallel)
        if allowed := choice.allowed_tools:
            names = frozenset(tool.function.name for tool in allowed.tools if tool.function)
            return ToolChoice(allowed.mode, parallel=parallel, allowed=names)
        if choice.function is None:
            raise unsupported("tool_choice", "use auto, none, required, allowed_tools or one function")
        return ToolChoice("required", choice.function.name)
