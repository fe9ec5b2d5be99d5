"""The request fields that all API dialects share, in the spellings of OpenAI, Anthropic and the other servers.

Unknown fields are ignored. A known field that affects the reply is honoured, refused by name, or logged.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, TypeVar

from pydantic import AfterValidator, AliasChoices, BaseModel, Field, NonNegativeInt, StrictBool

from luce.conf.schema.hardware import Fraction
from luce.conf.schema.model import Penalty, RepetitionPenalty, Temperature
from luce.engine.runtime.sampling import BANNED
from luce.serve.chat.conversation import Conversation, Json, Message, ReasoningPrefix, Tool, ToolChoice
from luce.serve.http.errors import ApiError, unsupported
from luce.serve.http.foreign_fields import check_foreign_fields
from luce.serve.http.thinking_fields import ThinkingFields, first_given
from luce.serve.images.processed import ProcessedImage
from luce.serve.model import Options


def _not_zero(limit: int) -> int:
    if limit == 0:
        raise ValueError("it must be 1 or more, or -1 for the server's limit")
    return limit


Item = TypeVar("Item")
# Validation stops at the first bad item. Otherwise a long invalid list would cost far more than a valid one.
Items = Annotated[list[Item], Field(fail_fast=True)]
# llama.cpp's clients send -1 for no limit of their own.
MaxTokens = Annotated[int, Field(ge=-1), AfterValidator(_not_zero)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Stop = Annotated[str, Field(max_length=1024)]
Stops = Annotated[Items[Stop], Field(max_length=64)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
# llama.cpp also takes a list of pairs, a text in place of a token id, and false to ban a token.
LogitBias = dict[str, StrictBool | float] | Items[tuple[int | str, StrictBool | float]]

_TOKEN_ID = re.compile(r"-?[0-9]{1,18}")
_MAX_BIAS = 100.0
_MAX_BIASED_CHARACTERS = 2**14
# llama.cpp's clients send one of these for a random seed.
_RANDOM_SEEDS = (-1, 2**32 - 1)


class SamplerFields(BaseModel, allow_inf_nan=False):
    """The sampling parameters and their valid ranges, under the names of SamplerConfig's fields."""

    temperature: Temperature | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )


class Body(SamplerFields, ThinkingFields, extra="allow", allow_inf_nan=False):
    """Every dialect accepts the sampling parameters, and the reasoning options of all the other dialects."""

    # Each unsupported field has the values, besides null, that are accepted because they have no effect.
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {"n": (1,), "n_cmpl": (1,), "moderation": ()}
    # The error message for a field that needs more than the generic one.
    REASONS: ClassVar[dict[str, str]] = dict.fromkeys(("n", "n_cmpl"), "this API has one reply; use Chat Completions")

    stream: bool | None = None
    seed: int | None = None
    random_seed: int | None = None
    logit_bias: LogitBias | None = None
    allowed_token_ids: Items[int] | None = None
    repeat_last_n: Annotated[int, Field(ge=-1)] | None = None
    n_predict: Annotated[int, Field(ge=-2)] | None = None
    min_tokens: NonNegativeInt | None = None
    ignore_eos: bool | None = None
    stop: Stops | Stop | None = None
    stop_sequences: Stops | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=64)] | None = None
    include_stop_str_in_output: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    documents: Items[Json] | None = None

    def refuse_unsupported(self) -> None:
        extra = self.model_extra or {}
        for name, harmless in self.UNSUPPORTED.items():
            if extra.get(name) is not None and extra[name] not in harmless:
                raise unsupported(name, *filter(None, [self.REASONS.get(name)]))
        check_foreign_fields(extra, continues="continue_final_message" in self.model_fields_set)

    def conversation(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        choice: ToolChoice,
        prefix: str = "",
        reasoning_prefix: ReasoningPrefix | None = None,
        images: Mapping[str, ProcessedImage] | None = None,
    ) -> Conversation:
        variables = dict(self.chat_template_kwargs.model_extra or {}) if self.chat_template_kwargs else {}
        variables |= {"documents": self.documents} if self.documents else {}
        thinking, response_format = self.requested_thinking(), self.requested_format()
        return Conversation(
            messages, tools, choice, thinking, prefix, variables, response_format, reasoning_prefix, images or {}
        )

    def options_with(
        self, max_tokens: int | None, stops: Sequence[str] | str | None, logprobs: int | None = None
    ) -> Options:
        """`stops` adds to the request's own stop strings."""
        lists = [[each] if isinstance(each, str) else each or [] for each in (stops, self.stop, self.stop_sequences)]
        sampler = self.model_dump(include=set(SamplerFields.model_fields), exclude_none=True)
        if self.repeat_last_n == 0:  # this is how llama.cpp turns its penalties off
            sampler |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}
        token_bias, text_bias = self._biases()
        return Options(
            logprobs=logprobs,
            max_tokens=first_given(each for each in (max_tokens, self.n_predict) if (each or 0) >= 0),
            min_tokens=self.min_tokens or 0,
            sampler=sampler,
            repetition_window=None if self.repeat_last_n == -1 else self.repeat_last_n,
            seed=first_given(seed for seed in (self.seed, self.random_seed) if seed not in _RANDOM_SEEDS),
            logit_bias=token_bias,
            text_bias=text_bias,
            allowed_tokens=self.allowed_token_ids or (),
            stops=[stop for each in lists for stop in each],
            stop_tokens=self.stop_token_ids or (),
            ignore_stop_tokens=bool(self.ignore_eos),
            includes_stop=bool(self.include_stop_str_in_output or self.no_stop_trim),
            shows_control_tokens=self.skip_special_tokens is False,
            hides_reasoning=self.hides_reasoning,
        )

    def _biases(self) -> tuple[dict[int, float], dict[str, float]]:
        """Returns the biases of token ids, and those of texts."""
        by_token, by_text, given = dict[int, float](), dict[str, float](), self.logit_bias or {}
        for key, value in given.items() if isinstance(given, dict) else given:
            bias = BANNED if value is False else max(-_MAX_BIAS, min(value, _MAX_BIAS))
            if isinstance(key, int) or (isinstance(given, dict) and _TOKEN_ID.fullmatch(key)):
                by_token[int(key)] = bias
            else:
                by_text[key] = bias
        if sum(map(len, by_text)) > _MAX_BIASED_CHARACTERS:
            message = f"logit_bias: its texts have over {_MAX_BIASED_CHARACTERS} characters; give token ids"
            raise ApiError(message, param="logit_bias")
        return by_token, by_text
