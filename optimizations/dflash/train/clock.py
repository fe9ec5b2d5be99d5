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
        self._began = seconds
        self.interrupted = False

    @property
    def seconds(self) -> float:
        return monotonic() - self._zero

    def due(self, task: str, every: float) -> bool:
        return self.seconds - self._last.get(task, self._began) >= every

    def did(self, task: str) -> None:
        """The wait counts from a task's end, so that a slow one cannot take all the time."""
        self._last[task] = self.seconds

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
