"""The parts of a request's body that all dialects share.

Unknown fields are ignored. A known one that promises something about the reply is honoured, or refused by name.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field, StrictBool

from luce.progress import notice
from luce.serve.conversation import Json, Thinking, Tool
from luce.serve.errors import unsupported
from luce.serve.model import Options, SamplerFields

Item = TypeVar("Item")
# Stops at the first bad item: a long list of them would otherwise cost far more to refuse than a good one to read.
Items = Annotated[list[Item], Field(fail_fast=True)]
Cap = Annotated[int, Field(ge=1)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Stop = Annotated[str, Field(max_length=1024)]
Stops = Annotated[Items[Stop], Field(max_length=64)]

NO_GRAMMARS = "luce cannot hold a reply to a format; ask for it in the prompt, or force a call with tool_choice"
NO_LOGPROBS = "luce does not report log-probabilities; leave it out"
# The types of parts that a model with eyes or ears would need.
MEDIA = frozenset({"image", "image_url", "input_image", "input_audio", "audio_url", "video_url", "file", "input_file"})


class Fields(BaseModel, extra="allow", allow_inf_nan=False):
    # Each with the values that promise nothing beside null, and the reason to give if it is not the usual one.
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {}
    REASONS: ClassVar[dict[str, str]] = dict.fromkeys(("logprobs", "top_logprobs"), NO_LOGPROBS) | dict.fromkeys(
        ("response_format", "format", "output_format", "grammar", "json_schema", "structured_outputs"), NO_GRAMMARS
    )

    def refuse_unsupported(self, prefix: str = "") -> None:
        for name, harmless in self.UNSUPPORTED.items():
            value = (self.model_extra or {}).get(name)
            if value is not None and value not in harmless:
                raise unsupported(prefix + name, *filter(None, [self.REASONS.get(name)]))
        for name, value in self:
            if isinstance(value, Fields):
                value.refuse_unsupported(f"{prefix}{name}.")


class ContentPart(BaseModel):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None

    def shown(self) -> str:
        """What is not text becomes a note. History comes back each turn, so refusing it would end the conversation."""
        if (text := self.text if self.text is not None else self.refusal) is not None:
            return text
        note_once("A part of type {} was left out of a prompt: the model reads only text.", self.type)
        return f"[{self.type} left out: this model reads only text]"


def text_of(content: str | Sequence[ContentPart] | None, separator: str = "\n") -> str:
    return content or "" if content is None or isinstance(content, str) else separator.join(p.shown() for p in content)


def refuse_media(content: str | Sequence[ContentPart] | None, param: str) -> None:
    """For the user's newest message, which can still be taken back."""
    if isinstance(content, list):
        for index, part in enumerate(content):
            if part.type in MEDIA:
                raise unsupported(f"{param}[{index}].type", f"the model reads only text; leave the {part.type} out")


def tool_of(name: str, description: str | None, parameters: Json | None, *, strict: bool | None) -> Tool:
    if strict:
        note_once("Tool {} is strict, but luce does not hold its arguments to the schema.", name)
    return Tool(name, description or "", parameters or {"type": "object", "properties": {}})


def skip_tool(kind: str) -> None:
    note_once("A tool of type {} was left out: it would have to run on the server.", kind)


def note_once(sentence: str, quoted: str) -> None:
    """Logs a sentence about a client's text, unless it has lately."""
    _note(sentence.format(repr(quoted[:80])))


_note = lru_cache(maxsize=1024)(notice)


class TemplateVariables(BaseModel, extra="allow"):
    enable_thinking: StrictBool | None = None


class ThinkingSwitch(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputOptions(Fields):
    """OpenAI's `reasoning` and `text`, and Anthropic's `output_config`."""

    UNSUPPORTED = {"format": ({"type": "text"},)}

    effort: str | None = None


class Body(Fields, SamplerFields):
    """Every dialect takes the sampler's fields, and thinking in every dialect's shape."""

    UNSUPPORTED = {
        "n": (1,),
        "response_format": ({}, {"type": "text"}),
        "grammar": ("",),
        "json_schema": (),
        "structured_outputs": (),
        "top_logprobs": (0,),
    }

    stream: bool | None = None
    seed: int | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    ignore_eos: bool | None = None
    chat_template_kwargs: TemplateVariables | None = None
    thinking: ThinkingSwitch | None = None
    reasoning_effort: str | None = None
    reasoning: OutputOptions | None = None
    output_config: OutputOptions | None = None

    def options_with(self, max_tokens: int | None, stops: Sequence[str] | str | None) -> Options:
        return Options(
            max_tokens=max_tokens,
            sampler=self.model_dump(include=set(SamplerFields.model_fields), exclude_none=True),
            seed=None if self.seed == -1 else self.seed,  # llama.cpp's clients ask for a random seed so
            logit_bias=self.logit_bias or {},
            stops=[stops] if isinstance(stops, str) else stops or [],
            ignore_stop_tokens=bool(self.ignore_eos),
        )

    def variables(self) -> dict[str, Any]:
        return dict(self.chat_template_kwargs.model_extra or {}) if self.chat_template_kwargs else {}

    def asked_thinking(self) -> Thinking:
        """The template's flag comes before `thinking`, and that before an effort."""
        switch = self.thinking or ThinkingSwitch()
        efforts = [self.reasoning_effort, *(shape.effort for shape in (self.reasoning, self.output_config) if shape)]
        effort = next((effort.lower() for effort in efforts if effort), None)
        votes = [
            self.chat_template_kwargs.enable_thinking if self.chat_template_kwargs else None,
            None if switch.type is None else switch.type != "disabled",
            None if switch.budget_tokens is None else True,
            None if effort is None else effort != "none",
        ]
        enabled = next((vote for vote in votes if vote is not None), None)
        return Thinking(enabled, switch.budget_tokens, None if effort == "none" else effort)
