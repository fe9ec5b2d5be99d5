"""The error that users are meant to read."""

import difflib
from collections.abc import Iterable


class LuceError(Exception):
    """A fault that the user can mend. The message is one line: the cause, then the remedy."""


def unknown(kind: str, name: str, known: Iterable[str]) -> LuceError:
    """The error for a name that is not among `known`, with the nearest one or else all of them."""
    choices = sorted(known)
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1)
    remedy = f"did you mean {by_lower[nearest[0]]!r}?" if nearest else f"choose from {', '.join(choices)}"
    return LuceError(f"unknown {kind} {name!r}; {remedy}")
