"""The request body of /api/chat."""

from functools import cached_property
from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from luce.serve.chat.content import ContentPart, text_of
from luce.serve.chat.conversation import Message, Role, ToolChoice
from luce.serve.chat.prompts import Prompt
from luce.serve.http.fields import Items
from luce.serve.http.image_parts import Content, attach_images, question_index
from luce.serve.model import Model
from luce.serve.ollama.fields import OllamaBody, image_parts, refuse_images
from luce.serve.ollama.reply import ChatWriter
from luce.serve.openai.chat_request import ChatTool, ToolCall, function_tools


def _role(given: object) -> object:
    return {"developer": "system"}.get(given.lower(), given.lower()) if isinstance(given, str) else given


class ChatMessage(BaseModel):
    role: Annotated[Role, BeforeValidator(_role)]
    content: str | None = None
    thinking: str | None = None
    images: Items[str] | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    @cached_property
    def image_parts(self) -> list[ContentPart]:
        return image_parts(self.images)

    def message(self) -> Message:
        text = text_of([*self.image_parts, ContentPart(text=self.content or "")])
        if self.role == "assistant":
            return Message(self.role, text, self.thinking or "", [call.call() for call in self.tool_calls or []])
        name = self.tool_name if self.role == "tool" else None
        return Message(self.role, text, call_id=self.tool_call_id or "", name=name or "")


class ChatBody(OllamaBody):
    messages: Items[ChatMessage] | None = None
    tools: Items[ChatTool] | None = None

    def prompt(self, model: Model) -> Prompt:
        """A last message of the assistant's is continued, unless it has tool calls."""
        if not self.messages:
            self.only_load()
        question = question_index([message.role for message in self.messages])
        if question is not None:
            refuse_images(self.messages[question].images, f"messages[{question}].images", model)
        contents = (
            Content(message.image_parts, f"messages[{index}].images", message.role, index == question)
            for index, message in enumerate(self.messages)
        )
        images = attach_images(model, contents)
        messages = [message.message() for message in self.messages]
        prefix = messages.pop().text if messages[-1].role == "assistant" and not messages[-1].calls else ""
        tools = function_tools(self.tools or [])
        return model.chat_prompt(self.conversation(messages, tools, ToolChoice(), prefix, images=images))

    def writer(self, model: Model) -> ChatWriter:
        return ChatWriter(model)
