"""The prompts for data collection: from the user's data, or opening words from which the target invents a question."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from itertools import count

from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.models.text.chat import ChatTemplate
from luce.models.text.tokenizer import Tokenizer
from luce.optimizations.dflash.train.texts import Conversation, Entry

# This private-use character marks the point in the rendered template at which the target continues the user's turn.
_GAP = "\ue000"


@dataclass(frozen=True)
class Prompt:
    """The target prefills `tokens` and generates a reply.

    If there is an `assistant_prefix`, the target first completes the user's turn, and then prefills that prefix.
    """

    # A prompt has the same number in every run with the same data and seed.
    number: int
    tokens: list[int]
    assistant_prefix: list[int] = field(default_factory=list)
    # If `tokens` already include the reply, this is where it starts, and the target generates nothing.
    reply_start: int | None = None


class PromptSource:
    def __init__(self, header: Header, context: int, seed: int, template_file: str | None = None) -> None:
        self._tokenizer, self._template = Tokenizer(header), ChatTemplate(header, template_file)
        self._context, self._seed = context, seed
        self.stop_tokens = self._tokenizer.stop_tokens

    def self_generated(self) -> Iterator[Prompt]:
        """Yields endless prompts of a few opening words each. Half of them enable thinking, if the model has it."""
        if not self._template.source:
            raise LuceError("the model has no chat template, so it cannot write conversations; give it train.data")
        openings = files(__package__).joinpath("openings.txt").read_text(encoding="utf-8").splitlines()
        rng = random.Random(self._seed)

        @cache
        def opened(opening: str, thinking: bool) -> tuple[list[int], list[int]]:
            text = self._template.render([{"role": "user", "content": opening + _GAP}], enable_thinking=thinking)
            before, _, after = text.partition(_GAP)
            return self._tokenizer.encode_prompt(before), self._tokenizer.encode(after)

        longest = max(sum(map(len, opened(max(openings, key=len), thinking))) for thinking in (False, True))
        if longest > self._context * 3 // 4:
            raise LuceError(f"the chat template leaves no room for a reply; set train.context={2 * longest} or more")
        return (Prompt(number, *opened(rng.choice(openings), rng.random() < 0.5)) for number in count())

    def from_data(self, entries: Sequence[Entry]) -> Iterator[Prompt]:
        """Yields the user's data once, in a shuffled order."""
        numbers = count()
        for entry in random.Random(self._seed).sample(entries, len(entries)):
            for tokens, reply_start in self._text(entry) if isinstance(entry, str) else self._conversation(entry):
                yield Prompt(next(numbers), tokens, reply_start=reply_start)

    def _text(self, text: str) -> Iterator[tuple[list[int], int | None]]:
        return self._chunks(self._tokenizer.encode_prompt(self._tokenizer.escape(text)), 1)

    def _conversation(self, messages: Conversation) -> Iterator[tuple[list[int], int | None]]:
        roles = [message["role"] for message in messages]
        if roles[-1] != "assistant":
            # A long prompt is truncated from the left, to leave room for the reply.
            yield self._template.encode(self._tokenizer, messages)[-(self._context * 3 // 4) :], None
            return
        before = messages[: roles.index("assistant")]
        reply_start = len(self._template.encode(self._tokenizer, before)) if before else 1
        yield from self._chunks(
            self._template.encode(self._tokenizer, messages, add_generation_prompt=False), reply_start
        )

    def _chunks(self, tokens: list[int], reply_start: int) -> Iterator[tuple[list[int], int | None]]:
        for start in range(0, len(tokens), self._context):
            piece, piece_reply_start = tokens[start : start + self._context], max(1, reply_start - start)
            if piece_reply_start < len(piece):
                yield piece, piece_reply_start
