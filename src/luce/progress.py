"""Prints progress bars and notices to standard error, so that standard output holds only a command's result."""

import io
import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import cache
from typing import Any

from tqdm import tqdm


def notice(text: str) -> None:
    """Prints one line above any progress bars."""
    tqdm.write(text, file=sys.stderr)


@cache
def notice_once(text: str) -> None:
    notice(text)


class _LossyFile(io.RawIOBase):
    """Standard error, which drops whatever cannot be written soon."""

    _DESCRIPTOR = 2
    _WAIT_MS = 100

    def __init__(self) -> None:
        self._poll, self._is_stuck = select.poll(), False
        self._poll.register(self._DESCRIPTOR, select.POLLOUT)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._DESCRIPTOR

    def isatty(self) -> bool:
        return os.isatty(self._DESCRIPTOR)

    def write(self, data: Any) -> int:
        # Only the first line that finds a pipe full waits for its reader.
        self._is_stuck = not self._poll.poll(0 if self._is_stuck else self._WAIT_MS)
        if not self._is_stuck:
            with suppress(OSError):
                return os.write(self._DESCRIPTOR, data[: select.PIPE_BUF])  # a longer write could block
        return len(data)


@contextmanager
def lossy_stderr() -> Iterator[None]:
    """Inside it, a line is lost if the log's disk is full, or its pipe is closed or is not being read."""
    if sys.stderr is not sys.__stderr__ or sys.stderr is None:  # the calling program has a log of its own
        yield
        return
    buffer = io.BufferedWriter(_LossyFile())
    with redirect_stderr(io.TextIOWrapper(buffer, sys.stderr.encoding, "backslashreplace", line_buffering=True)):
        yield


@contextmanager
def bar(description: str, total: float, *, unit: str = "", initial: float = 0) -> Iterator[Callable[[float], object]]:
    """Yields a function that advances a progress bar, which only a terminal shows. A `unit` of "B" counts bytes."""
    with tqdm(
        desc=description, total=total, initial=initial, unit=unit, unit_scale=unit == "B", leave=False, disable=None
    ) as shown:
        yield shown.update
