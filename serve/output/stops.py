"""Ends a stream of text at a stop string. The result does not depend on how the text is split into chunks."""

import re
from collections.abc import Iterable

# While stop strings are matched, a surrogate stands for a control token. No decoded text has a surrogate.
_FIRST_SURROGATE, _SURROGATE_COUNT = 0xD800, 2048
_SURROGATES = re.compile("[\ud800-\udfff]")


class StopMatcher:
    """The stop string that ends first wins. If two end at the same position, the longer wins."""

    def __init__(self, stops: Iterable[str], *, includes_stop: bool = False) -> None:
        # Each stop string has a form in which the control tokens that were seen so far are surrogates.
        self._forms = {stop: stop for stop in stops if stop}
        self._stops = dict(self._forms)  # from either form to the stop string
        self._surrogates: dict[str, str] = {}
        self._includes_stop = includes_stop
        self._buffered = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        if self.matched is not None:
            return ""
        if not self._stops:
            return text
        text = self._buffered + text
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start, stop = min(matches)
            self.matched, self._buffered = self._stops[stop], ""
            return self._visible(text[: end if self._includes_stop else start])
        safe = next(cut for cut in range(len(text) + 1) if any(stop.startswith(text[cut:]) for stop in self._stops))
        self._buffered = text[safe:]
        return self._visible(text[:safe])

    def feed_control_token(self, spelling: str) -> str:
        """The token counts only for a stop string that spells it whole. It is never returned as text."""
        if spelling not in self._surrogates:
            is_spelt = spelling and any(spelling in stop for stop in self._forms)
            if not is_spelt or len(self._surrogates) == _SURROGATE_COUNT:
                return ""
            surrogate = self._surrogates[spelling] = chr(_FIRST_SURROGATE + len(self._surrogates))
            self._forms = {stop: form.replace(spelling, surrogate) for stop, form in self._forms.items()}
            self._stops = {each: stop for stop, form in self._forms.items() for each in (stop, form)}
        return self.feed(self._surrogates[spelling])

    def flush(self) -> str:
        """Returns the text that was buffered because it might have been the start of a stop string."""
        buffered, self._buffered = self._buffered, ""
        return self._visible(buffered)

    def _visible(self, text: str) -> str:
        return _SURROGATES.sub("", text) if self._surrogates else text
