"""Collects the parser's output into parts and events, and ends the answer at a stop string."""

import uuid
from collections.abc import Iterable
from dataclasses import replace

from luce.serve.output.events import Closed, Delta, Event, Kind, Opened, Part
from luce.serve.output.line_limits import LineLimiter, LineLimits
from luce.serve.output.stops import StopMatcher


class Transcript:
    """Stop strings apply only to the answer's text. Stopping inside reasoning or a call would leave nothing useful."""

    def __init__(
        self,
        stops: Iterable[str] = (),
        *,
        one_call: bool = False,
        includes_stop: bool = False,
        hides_reasoning: bool = False,
        line_limits: LineLimits | None = None,
    ) -> None:
        self._limiter = LineLimiter(line_limits) if line_limits else None
        self._matcher = StopMatcher(stops, includes_stop=includes_stop)
        self._one_call, self.includes_stop, self._hides_reasoning = one_call, includes_stop, hides_reasoning
        # This is cleared while the reply is shorter than its `min_tokens`.
        self.obeys_stops = True
        self._events: list[Event] = []
        self._open: Part | None = None
        self._pieces: list[str] = []
        self.parts: list[Part] = []
        # Once this is set, further output is ignored.
        self.is_finished = False
        self.has_dropped_calls = False

    @property
    def stop_string(self) -> str | None:
        return self._matcher.matched

    @property
    def reached_line_limit(self) -> bool:
        return self._limiter is not None and self._limiter.is_reached

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def reasoning(self, text: str) -> None:
        self._flush_text()
        self._add(Kind.REASONING, "" if self._hides_reasoning else text)

    def text(self, text: str) -> None:
        if self._limiter and not self.is_finished:
            text = self._limiter.feed(text)
        self._add(Kind.TEXT, self._matcher.feed(text) if self.obeys_stops else text)
        if self.reached_line_limit:
            self._flush_text()
        self.is_finished |= self.stop_string is not None or self.reached_line_limit

    def control_token(self, spelling: str) -> None:
        """A control token has no text, but a stop string may spell it."""
        if self.obeys_stops and not (self._open and self._open.kind is Kind.CALL):
            self._add(Kind.TEXT, self._matcher.feed_control_token(spelling))
            self.is_finished |= self.stop_string is not None

    def open_call(self, name: str) -> None:
        self._flush_text()
        self.has_dropped_calls |= self.is_finished
        if not self.is_finished:
            self._start(Part(Kind.CALL, call_id=f"call_{uuid.uuid4().hex[:24]}", name=name))

    def arguments(self, text: str) -> None:
        self._add(Kind.CALL, text)

    def close_call(self) -> None:
        self._close()
        self.is_finished |= self._one_call

    def end(self, *, at_token_limit: bool = False) -> None:
        self._flush_text()
        in_call = self._open is not None and self._open.kind is Kind.CALL
        self._close(is_truncated=in_call or (at_token_limit and not self.is_finished))

    def _flush_text(self) -> None:
        self._add(Kind.TEXT, self._matcher.flush())

    def _add(self, kind: Kind, text: str) -> None:
        if text and not self.is_finished:
            part = self._open if self._open and self._open.kind is kind else self._start(Part(kind))
            self._pieces.append(text)
            self._events.append(Delta(part, text))

    def _start(self, part: Part) -> Part:
        self._close()
        self._open = part
        self._events.append(Opened(part))
        return part

    def _close(self, *, is_truncated: bool = False) -> None:
        if self._open:
            self.parts.append(replace(self._open, text="".join(self._pieces), is_truncated=is_truncated))
            self._events.append(Closed(self.parts[-1]))
            self._open, self._pieces = None, []
