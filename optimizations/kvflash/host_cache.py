"""Keeps sequences that outgrew the pool in host memory, so that a conversation's next turn need not prefill them."""

from collections import Counter, abc
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from luce.engine.images.tokens import PackedTokens

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class OffloadedSequence:
    """A snapshot of a whole sequence. Snapshots with a common prefix share that prefix's page arrays."""

    tokens: NDArray[np.int32]
    pages: abc.Sequence[Bytes]
    state: Bytes
    # The indices of the pages that attention saw, and of those among them that were recalled for their relevance.
    resident: abc.Sequence[int]
    recalled: abc.Sequence[int]
    # With `tokens`, these are the fields of PackedTokens.
    images: tuple[int, ...] = ()

    def is_prefix_of(self, tokens: NDArray[np.int32], images: tuple[int, ...]) -> bool:
        return self.images == images[: len(self.images)] and np.array_equal(self.tokens, tokens[: len(self.tokens)])

    @property
    def parts(self) -> list[NDArray[np.generic]]:
        return [self.tokens, self.state, *self.pages]


class HostCache:
    """An LRU cache of offloaded sequences. A shared array counts once against the capacity."""

    def __init__(self, capacity_bytes: float) -> None:
        self._capacity = capacity_bytes
        self._texts: list[OffloadedSequence] = []
        self._references: Counter[int] = Counter()
        self.bytes = 0

    def put(self, text: OffloadedSequence) -> None:
        for part in text.parts:
            self.bytes += 0 if self._references[id(part)] else part.nbytes
            self._references[id(part)] += 1
        as_long = [each for each in self._texts if len(each.tokens) == len(text.tokens)]
        for replaced in [each for each in as_long if each.is_prefix_of(text.tokens, text.images)]:
            self._drop(replaced)
        self._texts.append(text)
        while self.bytes > self._capacity:
            self._drop(self._texts[0])

    def longest_prefix_of(self, tokens: list[int]) -> OffloadedSequence | None:
        """Returns the longest cached prefix that leaves at least one token to prefill."""
        ids, images = PackedTokens.of(tokens[:-1])
        prefixes = (text for text in self._texts if text.is_prefix_of(np.asarray(ids), images))
        found = max(prefixes, key=lambda text: len(text.tokens), default=None)
        if found:
            self._texts.remove(found)
            self._texts.append(found)
        return found

    def _drop(self, text: OffloadedSequence) -> None:
        self._texts.remove(text)
        for part in text.parts:
            self._references[id(part)] -= 1
            if not self._references[id(part)]:
                del self._references[id(part)]
                self.bytes -= part.nbytes
