"""The request body of /v1/completions, and the fields that it shares with /v1/chat/completions."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PrivateAttr, StrictInt

from luce.serve.chat.fim import suffix_prompt
from luce.serve.chat.prompts import Prompt
from luce.serve.http.dialect import DialectBody
from luce.serve.http.errors import ApiError, unsupported
from luce.serve.http.fields import Items, MaxTokens, TopLogprobs
from luce.serve.http.thinking_fields import first_given
from luce.serve.model import Model, Options
from luce.serve.openai.completion_reply import CompletionWriter, Echo

MAX_CHOICES = 128
# The server's event loop builds an object for each logprob of an echoed prompt, and no stream advances meanwhile.
MAX_ECHOED_LOGPROBS = 2**17
ChoiceCount = Annotated[int, Field(ge=1, le=MAX_CHOICES)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionFields(DialectBody):
    stream_options: StreamOptions | None = None
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    n: ChoiceCount | None = None
    n_cmpl: ChoiceCount | None = None  # llama.cpp's, as is the next
    n_probs: Annotated[int, Field(ge=0)] | None = None
    best_of: int | None = None
    echo: bool | None = None

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def choices(self) -> int:
        return self.n_cmpl or self.n or 1

    def refuse_unsupported(self) -> None:
        if (self.best_of or 1) > self.choices:
            raise unsupported("best_of", "luce does not rank its replies; use n")
        super().refuse_unsupported()

    def options_with_logprobs(self, top_logprobs: int | None) -> Options:
        max_tokens = first_given(each for each in (self.max_completion_tokens, self.max_tokens) if each != -1)
        top_logprobs = first_given([top_logprobs, min(self.n_probs, 20) if self.n_probs else None])
        return replace(self.options_with(max_tokens, None, top_logprobs), choices=self.choices)


class CompletionBody(CompletionFields):
    given: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]] = Field(alias="prompt")
    suffix: str | None = None
    # With 0 and `echo`, a request only scores its prompt.
    max_tokens: Annotated[int, Field(ge=-1)] | None = None
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool | None = None
    truncation_side: Literal["left", "right"] | None = None
    _echoes: list[Echo] = PrivateAttr(default_factory=list)

    def options(self) -> Options:
        # Harnesses take the last logprob for the sampled token's, so it must be there even for a stop token.
        return replace(
            self.options_with_logprobs(self.logprobs), prompt_logprobs=bool(self.echo), stop_token_logprob=True
        )

    def prompt(self, model: Model) -> Prompt:
        return self.prompts(model)[0]

    def prompts(self, model: Model) -> list[Prompt]:
        is_batch = isinstance(self.given, list) and self.given and not isinstance(self.given[0], int)
        batch: Any = self.given if is_batch else [self.given]
        if len(batch) * self.choices > MAX_CHOICES:
            raise ApiError(f"prompt: the prompts times `n` may be at most {MAX_CHOICES}", param="prompt")
        pairs = [self._prompt_and_echo(model, each) for each in batch]
        prompts, self._echoes = [prompt for prompt, _ in pairs], [echo for _, echo in pairs]
        alternatives, tokens = self.options().logprobs, sum(echo.tokens for echo in self._echoes) * self.choices
        if alternatives is not None and tokens * (1 + alternatives) > MAX_ECHOED_LOGPROBS:
            message = f"echo: the prompt tokens times (1 + `logprobs`) may be at most {MAX_ECHOED_LOGPROBS}"
            raise ApiError(message, param="echo")
        return prompts

    def writer(self, model: Model) -> CompletionWriter:
        return CompletionWriter(model, streams_usage=self.streams_usage, choices=self.choices, echoes=self._echoes)

    def _fim_prompt(self, model: Model, prefix: str | list[int], suffix: str) -> Prompt:
        if self.echo or not isinstance(prefix, str):
            raise unsupported("suffix", "it needs a prompt that is text, and no `echo`")
        return self._within_truncation(suffix_prompt(model, prefix, suffix, self.requested_format()))

    def _prompt_and_echo(self, model: Model, given: str | list[int]) -> tuple[Prompt, Echo]:
        if self.suffix:
            return self._fim_prompt(model, given, self.suffix), Echo()
        tokenizer, limit = model.tokenizer, self.truncate_prompt_tokens or 0
        source = given
        if isinstance(given, str) and self.add_special_tokens is False:
            source = tokenizer.encode(given, as_prompt=True)
        prompt = model.raw_prompt(source, self.requested_format())
        if not (tokens := prompt.tokens):
            raise ApiError("the prompt is empty; give at least one token", param="prompt")
        if 0 < limit < len(tokens):
            source = tokens[:limit] if self.truncation_side == "right" else tokens[-limit:]
            prompt = model.raw_prompt(source, self.requested_format())
        if not self.echo:
            return prompt, Echo()
        first = prompt.tokens[:1]
        adds_bos = isinstance(source, str) and first == tokenizer.encode_prompt("")
        adds_bos = adds_bos and not str(source).startswith(tokenizer.decode(first, control=True))
        text = tokenizer.decode(prompt.tokens[adds_bos:], control=True)
        # Without its source, PFlash leaves the prompt whole.
        return replace(prompt, source=None), Echo(text, len(prompt.tokens), adds_bos)
