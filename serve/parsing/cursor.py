"""Lets a parser read a stream as if all of it were there.

A parser is a generator. It yields whenever the text so far cannot settle its question, so what it concludes never
depends on where the stream was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]


class Cursor:
    def __init__(self) -> None:
        self._ahead = ""
        self._behind: list[str] = []
        self._ended = False

    def push(self, text: str) -> None:
        self._ahead += text

    def end(self) -> None:
        self._ended = True

    def place(self) -> int:
        return len(self._behind)

    def since(self, place: int) -> str:
        return "".join(self._behind[place:])

    def rewind(self, place: int) -> None:
        self._ahead = self.since(place) + self._ahead
        del self._behind[place:]

    def advance(self, count: int) -> str:
        text, self._ahead = self._ahead[:count], self._ahead[count:]
        if text:
            self._behind.append(text)
        return text

    def at_end(self) -> Reading[bool]:
        while not self._ahead and not self._ended:
            yield
        return not self._ahead

    def peek(self, *marks: str) -> Reading[str | None]:
        """The mark that comes next, if one does. None of them may begin with another."""
        while not self._ahead.startswith(marks):
            if self._ended or not any(mark.startswith(self._ahead) for mark in marks):
                return None
            yield
        return next(mark for mark in marks if self._ahead.startswith(mark))

    def take(self, *marks: str) -> Reading[str | None]:
        mark = yield from self.peek(*marks)
        return mark and self.advance(len(mark))

    def skip_space(self) -> Reading[None]:
        while not (yield from self.at_end()) and self._ahead[0].isspace():
            self.advance(len(self._ahead) - len(self._ahead.lstrip()))

    def take_spaced(self, *marks: str) -> Reading[bool]:
        """Takes the marks in turn, each after any white space. Takes nothing unless all are there."""
        start = self.place()
        for mark in marks:
            yield from self.skip_space()
            if not (yield from self.take(mark)):
                self.rewind(start)
                return False
        return True

    def until(self, marks: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Passes text on as it comes, up to the first mark, which it returns and leaves ahead; None at the end."""
        pattern = _marks_or_their_starts(marks)
        while True:
            found = pattern.search(self._ahead)
            mark = found["whole"] if found else None
            if safe := found.start() if found and (mark or not self._ended) else len(self._ahead):
                sink(self.advance(safe))
            if mark or self._ended:
                return mark
            yield


@cache
def _marks_or_their_starts(marks: tuple[str, ...]) -> re.Pattern[str]:
    whole = "|".join(map(re.escape, marks))
    starts = "|".join(re.escape(mark[:length]) for mark in marks for length in range(1, len(mark)))
    return re.compile(f"(?P<whole>{whole or '(?!)'})|(?:{starts or '(?!)'})\\Z")
