"""A backtracking cursor that lets a parser treat a stream of text as if all of it had arrived.

A parser is a coroutine that yields whenever it needs more input to decide.
Its result therefore never depends on how the stream was split into chunks.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from luce.models.text.tokenizer import ESCAPE_MARKER

Result = TypeVar("Result")
Parse = Generator[None, None, Result]
Sink = Callable[[str], object]


class Cursor:
    """ESCAPE_MARKER keeps the text around it from matching a marker. It is left out of all text that is returned."""

    def __init__(self) -> None:
        self._unread = ""
        self._consumed: list[str] = []
        self._ended = False

    def push(self, text: str) -> None:
        self._unread += text

    def unread(self, text: str) -> None:
        """Puts the text before what has not been consumed."""
        self._unread = text + self._unread

    def end(self) -> None:
        self._ended = True

    def position(self) -> int:
        return len(self._consumed)

    def since(self, position: int) -> str:
        return "".join(self._consumed[position:]).replace(ESCAPE_MARKER, "")

    def rewind(self, position: int) -> None:
        self._unread = "".join(self._consumed[position:]) + self._unread
        del self._consumed[position:]

    def advance(self, count: int) -> str:
        text, self._unread = self._unread[:count], self._unread[count:]
        if text:
            self._consumed.append(text)
        return text.replace(ESCAPE_MARKER, "")

    def at_end(self) -> Parse[bool]:
        while not self._unread and not self._ended:
            yield
        return not self._unread

    def peek(self, *markers: str) -> Parse[str | None]:
        """Returns the marker at the cursor, if there is one. No marker may be a prefix of another."""
        while not self._unread.startswith(markers):
            if self._ended or not any(marker.startswith(self._unread) for marker in markers):
                return None
            yield
        return next(marker for marker in markers if self._unread.startswith(marker))

    def take(self, *markers: str) -> Parse[str | None]:
        marker = yield from self.peek(*markers)
        return marker and self.advance(len(marker))

    def skip_space(self) -> Parse[None]:
        while not (yield from self.at_end()) and self._unread[0].isspace():
            self.advance(len(self._unread) - len(self._unread.lstrip()))

    def take_spaced(self, *markers: str) -> Parse[bool]:
        """Consumes the markers in order, each after optional white space. If one is missing, nothing is consumed."""
        start = self.position()
        for marker in markers:
            yield from self.skip_space()
            if not (yield from self.take(marker)):
                self.rewind(start)
                return False
        return True

    def until(self, markers: tuple[str, ...], sink: Sink) -> Parse[str | None]:
        """Streams text to the sink up to the first marker, and returns that marker without consuming it.

        Returns None if the stream ends first.
        """
        pattern = _markers_or_their_prefixes(markers)
        while True:
            found = pattern.search(self._unread)
            marker = found["whole"] if found else None
            # The prefix of a marker is withheld while more text may still complete it.
            safe = found.start() if found and (marker or not self._ended) else len(self._unread)
            if safe:
                sink(self.advance(safe))
            if marker or self._ended:
                return marker
            yield


@cache
def _markers_or_their_prefixes(markers: tuple[str, ...]) -> re.Pattern[str]:
    whole = "|".join(map(re.escape, markers))
    prefixes = "|".join(re.escape(marker[:length]) for marker in markers for length in range(1, len(marker)))
    return re.compile(f"(?P<whole>{whole or '(?!)'})|(?:{prefixes or '(?!)'})\\Z")
