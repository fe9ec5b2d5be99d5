"""Ranks the parts of a text by their relevance to a question. An optimization supplies the scorer (`open_scorer`)."""

from collections.abc import Generator
from functools import partial
from typing import NamedTuple, Protocol

from luce.engine.scheduling.auxiliary import AuxiliaryJob, AuxiliaryQueue
from luce.errors import LuceError

_CHARACTERS_PER_TOKEN = 4


class Ranking(NamedTuple):
    """Cell i is the characters from edges[i] to edges[i + 1]. `order` lists the cells, the best first."""

    edges: list[int]
    order: list[int]


class Scorer(Protocol):
    def rank(self, text: str, question: str) -> Generator[None, None, Ranking]:
        """Runs one forward pass for each step of the generator. A scorer ranks one text at a time."""

    def close(self) -> None: ...


class Rankings:
    """The texts that wait for the scorer, in order. A scheduler shares `queue` with its other auxiliary jobs."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.queue = scorer, AuxiliaryQueue()
        self.done: dict[object, Ranking | LuceError] = {}

    @property
    def busy(self) -> bool:
        return self.queue.has_jobs_for(self)

    def submit(self, key: object, text: str, question: str) -> None:
        """The result will appear in `done` under `key`, and the caller removes it from there."""
        # PFlash's keys are integers. A running request may be waiting for any other text, so that is never deferred.
        tokens = len(text) // _CHARACTERS_PER_TOKEN if isinstance(key, int) else 0
        job = AuxiliaryJob(self.scorer.rank(text, question), partial(self.done.__setitem__, key), tokens)
        self.queue.submit(self, key, job)

    def cancel(self, key: object) -> None:
        self.done.pop(key, None)
        self.queue.cancel(self, key)

    def step(self) -> None:
        self.queue.step(self)

    def rank(self, text: str, question: str) -> Ranking:
        """Ranks one text to its end, for a caller that has the scorer to itself."""
        self.submit(self, text, question)
        try:
            while self not in self.done:
                self.step()
            if isinstance(ranking := self.done[self], LuceError):
                raise ranking
            return ranking
        finally:
            self.cancel(self)
