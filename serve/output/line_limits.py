"""Ends an autocompletion at the end of a line: when its code block closes, or when its time is up."""

from dataclasses import dataclass
from time import monotonic


@dataclass(frozen=True)
class LineLimits:
    """These are llama.cpp's `n_indent` and `t_max_predict_ms`. 0 turns a limit off."""

    min_indent: int = 0
    max_decode_ms: float = 0.0


class LineLimiter:
    """The first line is always complete, and its indentation is not checked, since it starts at the cursor."""

    def __init__(self, limits: LineLimits) -> None:
        self._limits = limits
        self._deadline: float | None = None
        # This is None except inside the white space that starts a later line.
        self._indent: int | None = None
        self.is_reached = False

    def feed(self, text: str) -> str:
        """Returns the part of the text that comes before a limit."""
        if self._deadline is None and self._limits.max_decode_ms > 0:
            self._deadline = monotonic() + self._limits.max_decode_ms / 1e3
        for index, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
                continue
            is_dedented = self._indent is not None and self._indent < self._limits.min_indent
            is_late = character == "\n" and self._deadline is not None and monotonic() > self._deadline
            if is_dedented or is_late:
                self.is_reached = True
                return text[: index if is_dedented else index + 1]
            self._indent = 0 if character == "\n" else None
        return text
