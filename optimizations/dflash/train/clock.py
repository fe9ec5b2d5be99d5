"""The time that a phase has taken, what is due in it, and whether the user wants it to stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic


class Clock:
    """Runs on from `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._zero = monotonic() - seconds
        self._last: dict[str, float] = {}
        self._took: dict[str, float] = {}
        self._began = self._asked = seconds
        self.interrupted = False

    @property
    def seconds(self) -> float:
        return monotonic() - self._zero

    def due(self, task: str, every: float) -> bool:
        """Never so often that the task takes over a fifth of the time."""
        self._asked = self.seconds
        return self._asked - self._last.get(task, self._began) >= max(every, 4 * self._took.get(task, 0))

    def did(self, task: str) -> None:
        self._last[task] = self.seconds
        self._took[task] = self.seconds - self._asked

    def __str__(self) -> str:
        return "{}:{:02}".format(*divmod(int(self.seconds), 60))

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM only set `interrupted`, and raise KeyboardInterrupt at the end. A second acts at once."""

        def note(*_: object) -> None:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted = True

        before = {kind: signal.signal(kind, note) for kind in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for kind, handler in before.items():
                signal.signal(kind, handler)
        if self.interrupted:
            raise KeyboardInterrupt
