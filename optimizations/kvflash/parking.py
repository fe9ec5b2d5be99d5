"""Texts that outgrew the pool, kept whole in host memory, so that the next turn need not read them again."""

from collections import Counter, abc
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Parked:
    """A sequence at one length. Texts that share a start share its pages."""

    tokens: NDArray[np.int32]
    pages: abc.Sequence[Bytes]
    state: Bytes
    # The numbers within the text of the pages that attention saw, and of those among them chosen for relevance.
    resident: abc.Sequence[int]
    recalled: abc.Sequence[int]

    @property
    def parts(self) -> list[NDArray[np.generic]]:
        return [self.tokens, self.state, *self.pages]


class Parking:
    """The texts that were used longest ago make room."""

    def __init__(self, capacity_bytes: float) -> None:
        self._capacity = capacity_bytes
        self._texts: list[Parked] = []
        self._holders: Counter[int] = Counter()
        self.bytes = 0

    def put(self, text: Parked) -> None:
        for part in text.parts:
            self.bytes += 0 if self._holders[id(part)] else part.nbytes
            self._holders[id(part)] += 1
        for replaced in [each for each in self._texts if np.array_equal(each.tokens, text.tokens)]:
            self._drop(replaced)
        self._texts.append(text)
        while self.bytes > self._capacity:
            self._drop(self._texts[0])

    def longest_start_of(self, tokens: list[int]) -> Parked | None:
        """It leaves at least one token to be read."""
        wanted = np.array(tokens[:-1], np.int32)
        starts = (text for text in self._texts if np.array_equal(text.tokens, wanted[: len(text.tokens)]))
        found = max(starts, key=lambda text: len(text.tokens), default=None)
        if found:
            self._texts.remove(found)
            self._texts.append(found)
        return found

    def _drop(self, text: Parked) -> None:
        self._texts.remove(text)
        for part in text.parts:
            self._holders[id(part)] -= 1
            if not self._holders[id(part)]:
                del self._holders[id(part)]
                self.bytes -= part.nbytes
