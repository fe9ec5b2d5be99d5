"""Splits a reply into reasoning, text and tool calls while it streams.

A well-formed call is streamed as it is generated.
A stray call is inside the reasoning, lacks its tags, or is quoted as code. A bare call that follows text is stray too.
A stray call counts only if it is complete, names a declared tool, and is followed by nothing but other calls.
Otherwise it is text.
"""

from dataclasses import dataclass, field

from luce.serve.output.transcript import Transcript
from luce.serve.parsing.calls import BufferedCall, CallFormat, CallSink, Schemas
from luce.serve.parsing.cursor import Cursor, Parse, Sink
from luce.serve.parsing.reasoning import THINK_TAGS, ReasoningFormat

_FENCE = "```"


@dataclass(frozen=True)
class OutputSyntax:
    """Describes what one reply may contain besides text."""

    may_reason: bool = False
    # Whether the prompt has already opened the reasoning block.
    in_reasoning: bool = False
    call_format: CallFormat | None = None
    schemas: Schemas = field(default_factory=dict)
    reasoning_format: ReasoningFormat = THINK_TAGS


@dataclass(frozen=True)
class _StrayCalls:
    calls: list[BufferedCall]
    text: str


class OutputParser:
    def __init__(self, syntax: OutputSyntax, transcript: Transcript) -> None:
        self._syntax, self._transcript = syntax, transcript
        self._cursor = Cursor()
        self._calls_in_reasoning: _StrayCalls | None = None
        self._coroutine = self._parse()
        self.in_reasoning = syntax.in_reasoning
        self._reasoning_text = _TextTrimmer(transcript.reasoning, after_markup=True, trims_end=True)

    @property
    def has_reasoned(self) -> bool:
        """This is False while the reasoning block holds nothing but its label and white space."""
        return bool(self._reasoning_text.last_character)

    def feed(self, text: str) -> None:
        self._cursor.push(text)
        next(self._coroutine, None)

    def end(self, *, at_token_limit: bool = False) -> None:
        self._cursor.end()
        next(self._coroutine, None)
        self._transcript.end(at_token_limit=at_token_limit)

    def open_call(self, name: str) -> None:
        """The answer makes a call of its own, so any calls at the end of the reasoning were only plans."""
        if self._calls_in_reasoning:
            self._transcript.reasoning(self._calls_in_reasoning.text)
            self._calls_in_reasoning = None
        self._transcript.open_call(name)

    def arguments(self, text: str) -> None:
        self._transcript.arguments(text)

    def close_call(self) -> None:
        self._transcript.close_call()

    def _parse(self) -> Parse[None]:
        cursor, syntax, transcript = self._cursor, self._syntax, self._transcript
        reasoning, has_reasoning = syntax.reasoning_format, syntax.in_reasoning
        if syntax.may_reason and not has_reasoning and (yield from cursor.take_spaced(reasoning.opener)):
            has_reasoning = self.in_reasoning = True
            if reasoning.label:
                yield from cursor.take(reasoning.label)
        if has_reasoning:
            self._calls_in_reasoning = yield from self._parse_reasoning()
            self.in_reasoning = False

        text = _TextTrimmer(transcript.text, after_markup=has_reasoning)
        if stray := (yield from _parse_section(cursor, syntax, text, self)):
            for call in stray.calls:
                call.emit(self)
            return
        text.flush()
        for call in self._calls_in_reasoning.calls if self._calls_in_reasoning else ():
            call.emit(transcript)

    def _parse_reasoning(self) -> Parse[_StrayCalls | None]:
        """The reasoning gets its own cursor, so that an unfinished call in it cannot consume the closing tag."""
        inner = Cursor()
        result: list[_StrayCalls | None] = []

        def parse() -> Parse[None]:
            result.append((yield from _parse_section(inner, self._syntax, self._reasoning_text, None)))

        def feed(chunk: str) -> None:
            inner.push(chunk)
            next(coroutine, None)

        coroutine, closer = parse(), self._syntax.reasoning_format.closer
        yield from self._cursor.until((closer,), feed)
        yield from self._cursor.take(closer)
        inner.end()
        next(coroutine, None)
        return result[0]


class _TextTrimmer:
    """Forwards text to a sink, without the white space that only separates the text from markup."""

    def __init__(self, sink: Sink, *, after_markup: bool, trims_end: bool = False) -> None:
        self._sink, self._after_markup = sink, after_markup
        # Whether trailing white space is buffered until it is known what follows.
        self.trims_end = trims_end
        self.pending_space = ""
        # This is empty until some text has been forwarded, and again after a call.
        self.last_character = ""

    def add(self, text: str) -> None:
        text = self.pending_space + text
        ready = text.rstrip() if self.trims_end or (self._after_markup and text.isspace()) else text
        self.pending_space = text[len(ready) :]
        if ready:
            self._sink(ready.lstrip("\n") if self._after_markup else ready)
            self._after_markup, self.last_character = False, ready[-1]

    def reset_after_call(self) -> None:
        self.pending_space, self.last_character, self._after_markup = "", "", True

    def flush(self) -> None:
        if self.last_character:
            self._sink(self.pending_space)


def _parse_section(
    cursor: Cursor, syntax: OutputSyntax, text: _TextTrimmer, sink: CallSink | None
) -> Parse[_StrayCalls | None]:
    """Parses to the end of the cursor, and returns the stray calls found there. With no sink, every call is stray."""
    call_format, is_fenced = syntax.call_format, False
    if call_format is None:
        yield from cursor.until((), text.add)
        return None
    text.trims_end = True
    while marker := (yield from cursor.until((*call_format.starts, _FENCE), text.add)):
        start = cursor.position()
        is_quoted = is_fenced or (text.last_character == "`" and not text.pending_space)
        is_misplaced = is_quoted or (call_format.is_bare and bool(text.last_character))
        if marker == _FENCE:
            starts_line = not text.last_character or "\n" in text.pending_space
            is_fenced ^= starts_line
        elif sink and marker == call_format.opener and not is_misplaced:
            if (yield from call_format.parse(cursor, syntax.schemas, sink)):
                text.reset_after_call()
                continue
        elif calls := (yield from _parse_final_calls(cursor, call_format, syntax.schemas)):
            return _StrayCalls(calls, text.pending_space + cursor.since(start).rstrip())
        cursor.rewind(start)
        text.add(cursor.advance(len(marker)))
    return None


def _parse_final_calls(cursor: Cursor, call_format: CallFormat, schemas: Schemas) -> Parse[list[BufferedCall]]:
    """Returns no calls unless all of them are complete, name declared tools, and reach the end of the cursor."""
    calls = []
    while (yield from cursor.peek(*call_format.starts)):
        call = BufferedCall()
        yield from call_format.parse(cursor, schemas, call)
        if not call.is_complete or call.name not in schemas:
            return []
        calls.append(call)
        yield from cursor.skip_space()
    return calls if (yield from cursor.at_end()) else []
