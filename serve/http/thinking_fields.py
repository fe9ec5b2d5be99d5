"""The request fields that turn reasoning on or off, set its budget, or leave it out of the reply."""

from collections.abc import Iterable
from typing import Annotated, Literal, TypeVar

from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, Field, StrictBool

from luce.serve.chat.conversation import Thinking
from luce.serve.chat.effort import EFFORTS
from luce.serve.http.format_fields import FormatFields, OutputOptions

Value = TypeVar("Value")
# -1 sets no budget.
Budget = Annotated[int, Field(ge=-1)]


def _named_effort(effort: object) -> object:
    """SGLang also takes a number from 0 to 1."""
    return EFFORTS[int(effort * len(EFFORTS))] if isinstance(effort, float) and 0 <= effort < 1 else effort


Effort = Annotated[str, BeforeValidator(_named_effort)]


class TemplateVariables(BaseModel, extra="allow"):
    enable_thinking: StrictBool | None = None


class ThinkingSwitch(BaseModel):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"] | None = None
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None


class ReasoningOptions(OutputOptions):
    """OpenAI's `reasoning`, with the fields that OpenRouter and SGLang add."""

    effort: Effort | None = Field(None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    enabled: bool | None = Field(None, validation_alias=AliasChoices("enabled", "enable"))
    max_tokens: Budget | None = None
    exclude: bool | None = None


class ThinkingFields(FormatFields):
    chat_template_kwargs: TemplateVariables | None = None
    enable_thinking: bool | None = None
    thinking: ThinkingSwitch | None = None
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions | None = None
    include_reasoning: bool | None = None
    prompt_mode: str | None = None  # Mistral's
    thinking_token_budget: Budget | None = None  # vLLM's
    reasoning_budget_tokens: Budget | None = None  # llama.cpp's, as is the next
    thinking_budget_tokens: Budget | None = None
    thinking_budget: Budget | None = Field(  # SGLang's
        None, validation_alias=AliasChoices("thinking_budget", AliasPath("custom_params", "thinking_budget"))
    )

    @property
    def hides_reasoning(self) -> bool:
        return self.include_reasoning is False or bool(self.reasoning and self.reasoning.exclude)

    def requested_thinking(self) -> Thinking:
        """An explicit switch takes precedence over a budget, and a budget over an effort."""
        switch, variables = self.thinking or ThinkingSwitch(), self.chat_template_kwargs or TemplateVariables()
        reasoning, extra = self.reasoning or ReasoningOptions.model_construct(), variables.model_extra or {}
        efforts = [self.reasoning_effort, reasoning.effort, self.output_config.effort if self.output_config else None]
        effort = next((effort.lower() for effort in efforts if effort), None)
        budgets = [switch.budget_tokens, reasoning.max_tokens, self.thinking_token_budget, self.thinking_budget]
        budgets += [self.reasoning_budget_tokens, self.thinking_budget_tokens]
        budget = first_given(each for each in budgets if each != -1)
        signals = [
            variables.enable_thinking,
            extra["thinking"] if isinstance(extra.get("thinking"), bool) else None,
            self.enable_thinking,
            None if switch.type is None else switch.type in ("enabled", "adaptive"),
            reasoning.enabled,
            None if budget is None else True,
            None if effort is None else effort != "none",
            self.prompt_mode == "reasoning" or None,
        ]
        return Thinking(first_given(signals), budget, None if effort == "none" else effort)


def first_given(values: Iterable[Value | None]) -> Value | None:
    return next((value for value in values if value is not None), None)
