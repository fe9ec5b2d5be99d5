"""The markup that separates a model's reasoning from its answer."""

from dataclasses import dataclass

from luce.serve.parsing.messages import CHANNEL, CONSTRAIN, MESSAGE, NEXT_MESSAGE, START, MessageFormat


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    # The text that follows the opener, such as the name of Gemma's channel.
    label: str
    # The text between the closer and the answer.
    gap: str
    # The white space on each side of the reasoning.
    padding: str = "\n"
    # The tags that are control tokens. Only the token is markup: the same spelling in ordinary tokens is text.
    control_tags: tuple[str, ...] = ()
    # Whether the template has no switch for thinking, so that luce turns it off with an empty reasoning block.
    is_always_on: bool = False
    # This is set if the reasoning is one of several messages, which all end with `closer`.
    messages: MessageFormat | None = None

    @property
    def opening(self) -> str:
        return f"{self.opener}{self.label}{self.padding}"

    @property
    def closing(self) -> str:
        return f"{self.padding}{self.closer}{self.gap}"

    @property
    def answer_header(self) -> str:
        """The markup after `gap` that starts an answer, as opposed to a call or further reasoning."""
        return self.messages.answer_header if self.messages else ""

    def is_used_in(self, template_source: str) -> bool:
        return (self.opener if self.messages else self.closer) in template_source

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener + self.label)

    def is_closed_by(self, prompt: str) -> bool:
        """A template turns reasoning off by ending the prompt with an empty reasoning block."""
        return prompt.rstrip().endswith(self.closer)


def _in_messages(header: str, end: str, header_tags: tuple[str, ...], messages: MessageFormat) -> ReasoningFormat:
    tags = (START, MESSAGE, end, *header_tags)
    return ReasoningFormat(header + MESSAGE, end, "", NEXT_MESSAGE, "", tags, is_always_on=True, messages=messages)


THINK_TAGS = ReasoningFormat("<think>", "</think>", "", "\n\n")
THOUGHT_CHANNEL = ReasoningFormat("<|channel>", "<channel|>", "thought", "")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]", "", "", "", ("[THINK]", "[/THINK]"), is_always_on=True)
HARMONY = _in_messages(
    f"{CHANNEL}analysis",
    "<|end|>",
    (CHANNEL, CONSTRAIN),
    MessageFormat(f"{CHANNEL}analysis", f"{CHANNEL}final{MESSAGE}", f"{CHANNEL}commentary{MESSAGE}"),
)
GLIMMER = _in_messages(" to=self", "<|eom|>", (), MessageFormat("to=self", f" to=user{MESSAGE}", f" to=user{MESSAGE}"))
