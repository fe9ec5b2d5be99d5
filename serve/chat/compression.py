"""Applies PFlash to a prompt. Only user and tool messages are compressed, so the template's structure is preserved."""

from dataclasses import dataclass, field, replace
from time import perf_counter

from luce.engine.scheduling.relevance import Ranking, Rankings
from luce.optimizations.pflash.compressor import Cut, Text
from luce.serve.chat.conversation import Conversation, Message
from luce.serve.chat.images import split_at_markers
from luce.serve.chat.prompts import Prompt
from luce.serve.http.errors import ContextOverflow
from luce.serve.model import Model


@dataclass(frozen=True)
class Compression:
    """A planned compression. `prompt` completes it once the scorer has ranked the new text."""

    model: Model
    original: Prompt
    cut: Cut
    started: float = field(default_factory=perf_counter)

    def prompt(self, ranking: Ranking) -> Prompt:
        texts = self.model.compressor.apply(self.cut, ranking)
        return self.with_statistics(prompt_with_texts(self.model, self.original, texts))

    def with_statistics(self, prompt: Prompt) -> Prompt:
        dropped = max(0, len(self.original.tokens) - len(prompt.tokens))
        return replace(prompt, dropped=dropped, compress_ms=1e3 * (perf_counter() - self.started))


def _pieces(message: Message) -> list[tuple[str, bool]]:
    """Splits a message into its texts and its images, and says which are texts. The scorer never sees an image."""
    pieces = split_at_markers(message.text)
    return [(piece, index % 2 == 0) for index, piece in enumerate(pieces) if piece or len(pieces) == 1]


def prompt_with_texts(model: Model, original: Prompt, texts: list[str]) -> Prompt:
    if isinstance(original.source, Conversation):
        shortened, messages = iter(texts), []
        for message in original.source.messages:
            pieces = [next(shortened) if is_text else piece for piece, is_text in _pieces(message)]
            messages.append(replace(message, text="".join(pieces)))
        return model.chat_prompt(replace(original.source, messages=messages))
    return replace(model.raw_prompt(texts[0]), grammar=original.grammar)


def compression_of(model: Model, prompt: Prompt, context: int) -> Compression | None:
    """Returns None if the prompt needs no compression. A prompt that cannot fit even compressed is rejected at once."""
    source, length = prompt.source, len(prompt.tokens)
    if source is None or (keep := model.compressor.keep(length)) == 1:
        return None
    if keep * length >= context:
        raise ContextOverflow(length, context)
    if isinstance(source, Conversation):
        texts = [
            Text(piece, message.role in ("user", "tool"))
            for message in source.messages
            for piece, is_text in _pieces(message)
            if is_text
        ]
    else:
        texts = [Text(source, may_shrink=True)]
    return Compression(model, prompt, model.compressor.plan(texts, prompt.question, keep))


def compressed(model: Model, prompt: Prompt, context: int, rankings: Rankings | None) -> Prompt:
    """Compresses the prompt synchronously, for a caller that runs the engine in its own process."""
    if not rankings or not (compression := compression_of(model, prompt, context)):
        return prompt
    return compression.prompt(rankings.rank(compression.cut.new, compression.cut.question))
