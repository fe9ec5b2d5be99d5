"""Ranks the parts of a text by their relevance to a question. An optimization supplies the scorer (`open_scorer`)."""

from collections.abc import Generator
from typing import NamedTuple, Protocol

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


class _Work(NamedTuple):
    passes: Generator[None, None, Ranking]
    characters: int


class Rankings:
    """The FIFO queue of texts that wait for the scorer."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self._waiting: dict[object, _Work] = {}
        self.done: dict[object, Ranking | LuceError] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    @property
    def compressing_tokens(self) -> int:
        """Estimates the next text's length if it is PFlash's, whose keys are integers, and is otherwise 0.

        A running request may be waiting for any other text.
        """
        key = next(iter(self._waiting), None)
        return self._waiting[key].characters // _CHARACTERS_PER_TOKEN if isinstance(key, int) else 0

    def submit(self, key: object, text: str, question: str) -> None:
        """The result will appear in `done` under `key`, and the caller removes it from there."""
        self._waiting[key] = _Work(self.scorer.rank(text, question), len(text))

    def cancel(self, key: object) -> None:
        self.done.pop(key, None)
        if work := self._waiting.pop(key, None):
            work.passes.close()

    def step(self) -> None:
        key, work = next(iter(self._waiting.items()))
        try:
            return next(work.passes)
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
