"""Ranks the parts of a text by their relevance to a question. An optimization supplies the scorer (`open_scorer`)."""

from collections.abc import Generator
from typing import NamedTuple, Protocol

from luce.errors import LuceError


class Ranking(NamedTuple):
    """Cell i is the characters from edges[i] to edges[i + 1]. `order` lists the cells, the best first."""

    edges: list[int]
    order: list[int]


class Scorer(Protocol):
    def rank(self, text: str, question: str) -> Generator[None, None, Ranking]:
        """Runs one forward pass for each step of the generator. A scorer ranks one text at a time."""

    def close(self) -> None: ...


class Rankings:
    """The FIFO queue of texts that wait for the scorer."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self._waiting: dict[object, Generator[None, None, Ranking]] = {}
        self.done: dict[object, Ranking | LuceError] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    @property
    def is_compressing(self) -> bool:
        """Whether the next text is PFlash's, whose keys are integers. A running request may wait for any other."""
        return isinstance(next(iter(self._waiting), None), int)

    def submit(self, key: object, text: str, question: str) -> None:
        """The result will appear in `done` under `key`, and the caller removes it from there."""
        self._waiting[key] = self.scorer.rank(text, question)

    def cancel(self, key: object) -> None:
        self.done.pop(key, None)
        if work := self._waiting.pop(key, None):
            work.close()

    def step(self) -> None:
        key, work = next(iter(self._waiting.items()))
        try:
            return next(work)
        except StopIteration as end:
            self.done[key] = end.value
        except LuceError as error:
            self.done[key] = error
        del self._waiting[key]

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
