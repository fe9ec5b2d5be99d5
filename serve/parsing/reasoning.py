"""The tags that separate a model's reasoning from its answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    # The text that follows the opener, such as the name of Gemma's channel.
    label: str
    # The white space between the closer and the answer.
    gap: str

    @property
    def opening(self) -> str:
        return f"{self.opener}{self.label}\n"

    @property
    def closing(self) -> str:
        return f"\n{self.closer}{self.gap}"

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener + self.label)

    def is_closed_by(self, prompt: str) -> bool:
        """A template turns reasoning off by ending the prompt with an empty reasoning block."""
        return prompt.rstrip().endswith(self.closer)


THINK_TAGS = ReasoningFormat("<think>", "</think>", "", "\n\n")
THOUGHT_CHANNEL = ReasoningFormat("<|channel>", "<channel|>", "thought", "")
