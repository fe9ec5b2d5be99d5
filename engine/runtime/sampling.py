"""A sequence's sampling parameters, and the token counts that its penalties need."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from luce.engine.runtime.library import ADJUSTMENT, SAMPLER

# LUCE_IN_PROMPT of luce.h
IN_PROMPT = 1 << 30
# No logit can outweigh this bias, but a grammar's mask does.
BANNED = -1e4


@dataclass(frozen=True)
class Sampling:
    """The fields of `luce_sampler`. The default is greedy decoding."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # The prompt's length. The presence and frequency penalties count the sequence's tokens from this position on.
    generated_from: int = 0
    # The repetition penalty also counts this many of the prompt's last tokens. None is the whole prompt.
    repetition_window: int | None = None

    @property
    def penalized_prompt(self) -> range:
        """The positions of the prompt that the repetition penalty counts."""
        window = self.generated_from if self.repetition_window is None else self.repetition_window
        return range(0 if self.repetition_penalty == 1 else self.generated_from)[-window:] if window else range(0)

    @cached_property
    def penalizes(self) -> bool:
        return (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)

    @cached_property
    def adjusts(self) -> bool:
        return self.penalizes or bool(self.logit_bias)

    @cached_property
    def packed(self) -> bytes:
        filters = (self.temperature, self.top_k, self.top_p, self.min_p)
        penalties = (self.presence_penalty, self.frequency_penalty, self.repetition_penalty)
        return SAMPLER.pack(self.seed % 2**64, *filters, *penalties)


GREEDY = Sampling()


class LogitAdjustments:
    """A sequence's `luce_logit_adjustment` table. It stays packed, so a step updates only its new tokens' entries."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self._table = bytearray()
        self._offsets: dict[int, int] = {}
        self._counted_to = sampling.generated_from
        self._in_prompt: set[int] = set()
        self._unmarked = sampling.penalized_prompt
        self._count(sampling.logit_bias, 0)

    def table(self, committed: list[int], scheduled: Iterable[int]) -> bytes:
        """Returns the entries for the committed and the scheduled tokens. Only the committed ones stay counted."""
        if not self.sampling.penalizes:
            return bytes(self._table)
        scheduled = list(scheduled)
        if self._unmarked:
            self._mark_prompt(committed + scheduled)
        self._count(committed[self._counted_to :], 1)
        self._counted_to = max(self._counted_to, len(committed))
        generated = scheduled[self._counted_to - len(committed) :]
        self._count(generated, 1)
        table = bytes(self._table)
        self._count(generated, -1)
        return table

    def _mark_prompt(self, tokens: list[int]) -> None:
        known = tokens[self._unmarked.start : self._unmarked.stop]
        # A negative id stands for a given embedding.
        new = {token for token in known if token >= 0} - self._in_prompt
        self._count(sorted(new), IN_PROMPT)
        self._in_prompt |= new
        self._unmarked = self._unmarked[len(known) :]

    def _count(self, tokens: Iterable[int], change: int) -> None:
        for token in tokens:
            offset = self._offsets.setdefault(token, len(self._table))
            if offset == len(self._table):
                self._table += ADJUSTMENT.pack(token, 0, self.sampling.logit_bias.get(token, 0.0))
            _, occurrences, bias = ADJUSTMENT.unpack_from(self._table, offset)
            ADJUSTMENT.pack_into(self._table, offset, token, occurrences + change, bias)
