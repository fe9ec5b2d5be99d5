"""The request bodies of /v1/chat/completions and /v1/completions."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictInt

from luce.serve.chat.content import ContentPart, refuse_media, skip_tool, text_of, tool_of
from luce.serve.chat.conversation import Call, Json, Message, Tool, ToolChoice
from luce.serve.chat.json_text import arguments_of
from luce.serve.chat.prompts import Prompt
from luce.serve.http.dialect import DialectBody
from luce.serve.http.errors import ApiError, unsupported
from luce.serve.http.fields import Body, Items, MaxTokens, Name, Stop, Stops, TopLogprobs
from luce.serve.model import Model, Options
from luce.serve.openai.chat_reply import ChatWriter, CompletionWriter


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class _CompletionBase(DialectBody):
    stream_options: StreamOptions | None = None
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    stop: Stops | Stop | None = None

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options_with_logprobs(self, top_logprobs: int | None) -> Options:
        return self.options_with(self.max_completion_tokens or self.max_tokens, self.stop, top_logprobs)


class CalledFunction(BaseModel):
    name: str
    arguments: str | Json | None = None


class ToolCall(BaseModel):
    id: str | None = None
    function: CalledFunction

    def call(self) -> Call:
        return Call(self.id or "", self.function.name, arguments_of(self.function.arguments))


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def message(self) -> Message:
        if self.role == "assistant":
            calls = [call.call() for call in self.tool_calls or []]
            text = text_of(self.content or self.refusal, "")
            return Message(self.role, text, self.reasoning_content or self.reasoning or "", calls)
        role = "system" if self.role == "developer" else self.role
        name = self.name if role == "tool" else None
        return Message(role, text_of(self.content), call_id=self.tool_call_id or "", name=name or "")


class Function(BaseModel):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ChatTool(BaseModel):
    type: str = "function"
    function: Function | None = None


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChatTool]


class ChosenTool(ChatTool):
    allowed_tools: AllowedTools | None = None


class ChatBody(_CompletionBase):
    UNSUPPORTED = Body.UNSUPPORTED | {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
    }

    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    tools: Items[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTool | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None

    def options(self) -> Options:
        return self.options_with_logprobs(self.top_logprobs or (0 if self.logprobs else None))

    def prompt(self, model: Model) -> Prompt:
        last = len(self.messages) - 1
        # Agents send the images that a tool returned in a user message, which must not be rejected.
        if self.messages[last].role == "user" and self.messages[last - 1].role != "tool":
            refuse_media(self.messages[last].content, f"messages[{last}].content")
        messages = [message.message() for message in self.messages]
        prefix = messages.pop().text if self.continue_final_message and messages[last].role == "assistant" else ""
        return model.chat_prompt(self.conversation(messages, self._tools(), self._choice(), prefix))

    def writer(self, model: Model) -> ChatWriter:
        return ChatWriter(model, streams_usage=self.streams_usage)

    def _tools(self) -> list[Tool]:
        tools = []
        for index, tool in enumerate(self.tools or []):
            if function := tool.function:
                tools.append(tool_of(function.name, function.description, function.parameters, strict=function.strict))
            elif tool.type in ("function", "custom"):
                param = f"tools[{index}].function"
                raise ApiError(f"{param}: it is missing; describe each tool as a function", param=param)
            else:
                skip_tool(tool.type)
        return tools

    def _choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return ToolChoice(choice, parallel=parallel)
        if allowed := choice.allowed_tools:
            names = frozenset(tool.function.name for tool in allowed.tools if tool.function)
            return ToolChoice(allowed.mode, parallel=parallel, allowed=names)
        if choice.function is None:
            raise unsupported("tool_choice", "use auto, none, required, allowed_tools or one function")
        return ToolChoice("required", choice.function.name)


class CompletionBody(_CompletionBase):
    UNSUPPORTED = Body.UNSUPPORTED | {"echo": (False,), "suffix": ("",), "best_of": (1,)}

    given: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]] = Field(alias="prompt")
    logprobs: TopLogprobs | None = None

    def options(self) -> Options:
        return self.options_with_logprobs(self.logprobs)

    def prompt(self, model: Model) -> Prompt:
        prompt: Any = self.given
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):  # evaluation harnesses send a list
            if len(prompt) > 1:
                raise ApiError("prompt: a list of prompts is not supported; send a request for each", param="prompt")
            prompt = prompt[0]
        return model.raw_prompt(prompt, self.requested_format())

    def writer(self, model: Model) -> CompletionWriter:
        return CompletionWriter(model, streams_usage=self.streams_usage)
