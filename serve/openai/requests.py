"""The request bodies. Unknown fields are ignored; a known one that luce cannot honour is refused by name."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field, StrictInt

from luce.serve.errors import ApiError
from luce.serve.model import Options, SamplerFields

Cap = Annotated[int, Field(ge=1)]
Stop = Annotated[str, Field(max_length=1024)]
Item = TypeVar("Item")
# Stops at the first bad item: a long list of them would otherwise cost far more to refuse than a good one to read.
Items = Annotated[list[Item], Field(fail_fast=True)]


class Fields(BaseModel, extra="allow", allow_inf_nan=False):
    # Fields that promise something about the reply, each with the values that promise nothing beside null.
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {}

    def refuse_unsupported(self, prefix: str = "") -> None:
        for name, harmless in self.UNSUPPORTED.items():
            value = (self.model_extra or {}).get(name)
            if value is not None and value not in harmless:
                raise _unsupported(prefix + name)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(Fields, SamplerFields):
    UNSUPPORTED = {
        "n": (1,),
        "response_format": ({}, {"type": "text"}),
        "grammar": ("",),
        "json_schema": (),
    }

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Cap | None = None
    max_completion_tokens: Cap | None = None
    seed: int | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: Annotated[Items[Stop], Field(max_length=64)] | Stop | None = None
    ignore_eos: bool | None = None

    def options(self) -> Options:
        return Options(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            sampler=self.model_dump(include=set(SamplerFields.model_fields), exclude_none=True),
            seed=None if self.seed == -1 else self.seed,  # llama.cpp's clients ask for a random seed so
            logit_bias=self.logit_bias or {},
            stops=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            ignore_stop_tokens=bool(self.ignore_eos),
        )


class Part(BaseModel):
    type: Literal["text"]
    text: str


class Message(Fields):
    UNSUPPORTED = {"tool_calls": ([],), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part] | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, str]:
        content = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        message = {"role": "system" if self.role == "developer" else self.role, "content": content or ""}
        return message | ({"reasoning_content": self.reasoning_content} if self.reasoning_content else {})


class ChatBody(Body):
    UNSUPPORTED = Body.UNSUPPORTED | {
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "reasoning_effort": (),
        "thinking": (),
        "modalities": (["text"],),
    }

    messages: Annotated[Items[Message], Field(min_length=1)]
    chat_template_kwargs: dict[str, Any] | None = None

    def refuse_unsupported(self, prefix: str = "") -> None:
        super().refuse_unsupported(prefix)
        for index, message in enumerate(self.messages):
            message.refuse_unsupported(f"messages[{index}].")


class CompletionBody(Body):
    UNSUPPORTED = Body.UNSUPPORTED | {"logprobs": (), "echo": (False,), "suffix": ("",), "best_of": (1,)}

    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]

    def one_prompt(self) -> str | list[int]:
        """Evaluation harnesses wrap a single prompt in a list."""
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise ApiError("prompt: a list of prompts is not supported; send a request for each", param="prompt")
            prompt = prompt[0]
        return prompt if isinstance(prompt, str) else list(prompt)


def _unsupported(name: str) -> ApiError:
    return ApiError(f"{name}: luce does not support this; leave it out", param=name, code="unsupported_parameter")
