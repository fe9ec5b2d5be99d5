"""Splits a reply into reasoning, text and tool calls while it streams.

A well-formed call is streamed as it is generated.
A stray call is inside the reasoning, lacks its tags, or is quoted as code. A bare call that follows text is stray too.
A stray call counts only if it is complete, names a declared tool, and is followed by nothing but other calls.
Otherwise it is text.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from luce.serve.output.transcript import Transcript
from luce.serve.parsing.calls import BufferedCall, BufferedCalls, CallFormat, CallSink, Schemas
from luce.serve.parsing.cursor import Cursor, Parse, Result, Sink
from luce.serve.parsing.messages import CHANNEL, MESSAGE, START, MessageFormat, parse_header, recipient_of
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
    # In a reply of messages, whether the prompt already has the header of the answer.
    in_answer: bool = False


@dataclass(frozen=True)
class _StrayCalls:
    calls: list[BufferedCall]
    text: str


class OutputParser:
    def __init__(self, syntax: OutputSyntax, transcript: Transcript) -> None:
        self._syntax, self._transcript = syntax, transcript
        self._cursor = Cursor()
        self._calls_in_reasoning: _StrayCalls | None = None
        messages = syntax.reasoning_format.messages
        self._coroutine = self._parse_messages(messages) if messages else self._parse()
        self.in_reasoning = syntax.in_reasoning
        # Whether the text that comes next is the header of a message, and so reaches no client.
        self.in_header = False
        self._in_call = self._at_token_limit = False
        self._reasoning_text = _TextTrimmer(transcript.reasoning, after_markup=True, trims_end=True)

    @property
    def has_reasoned(self) -> bool:
        """This is False while the reasoning block holds nothing but its label and white space."""
        return bool(self._reasoning_text.last_character)

    def feed(self, text: str) -> None:
        self._cursor.push(text)
        next(self._coroutine, None)

    def end(self, *, at_token_limit: bool = False) -> None:
        self._at_token_limit = at_token_limit
        self._cursor.end()
        next(self._coroutine, None)
        self._transcript.end(at_token_limit=at_token_limit)

    def open_call(self, name: str) -> None:
        """The answer makes a call of its own, so any calls at the end of the reasoning were only plans."""
        if self._calls_in_reasoning:
            self._transcript.reasoning(self._calls_in_reasoning.text)
            self._calls_in_reasoning = None
        self._in_call = True
        self._transcript.open_call(name)

    def arguments(self, text: str) -> None:
        self._transcript.arguments(text)

    def close_call(self) -> None:
        self._in_call = False
        self._transcript.close_call()

    def _parse(self) -> Parse[None]:
        cursor, syntax, transcript = self._cursor, self._syntax, self._transcript
        reasoning, has_reasoning = syntax.reasoning_format, syntax.in_reasoning
        if syntax.may_reason and not has_reasoning and (yield from cursor.take_spaced(reasoning.opener)):
            has_reasoning = self.in_reasoning = True
            if reasoning.label:
                yield from cursor.take(reasoning.label)
        if has_reasoning:
            self._calls_in_reasoning = yield from _parse_up_to(
                cursor, (reasoning.closer,), lambda inner: _parse_section(inner, syntax, self._reasoning_text, None)
            )
            yield from cursor.take(reasoning.closer)
            self.in_reasoning = False

        text = _TextTrimmer(transcript.text, after_markup=has_reasoning)
        if stray := (yield from _parse_section(cursor, syntax, text, self)):
            for call in stray.calls:
                call.emit(self)
            return
        text.flush()
        for call in self._calls_in_reasoning.calls if self._calls_in_reasoning else ():
            call.emit(transcript)

    def _parse_messages(self, messages: MessageFormat) -> Parse[None]:
        """A message's header says what it holds, so these replies have no stray calls."""
        cursor, syntax = self._cursor, self._syntax
        answer, end = _TextTrimmer(self._transcript.text, after_markup=False), syntax.reasoning_format.closer
        header = messages.reasoning_field if syntax.in_reasoning else "" if syntax.in_answer else None
        while not self._in_call:  # a call that its message cut off stays truncated
            run_on = ""
            if header is None:
                self.in_header = True
                if (yield from cursor.at_end()):
                    return
                header, run_on = yield from parse_header(cursor, end)
                self.in_header = False
            is_reasoning = messages.reasoning_field in header
            text = self._reasoning_text if is_reasoning else answer
            text.start_paragraph()
            text.add("" if self._at_token_limit else run_on)
            # gpt-oss sometimes starts the next message without ending this one.
            ends = (end, START, CHANNEL)
            if syntax.call_format and _may_be_call(header, syntax.schemas):
                yield from _parse_up_to(
                    cursor, ends, partial(self._parse_call_message, syntax.call_format, header, text)
                )
            else:
                self.in_reasoning = is_reasoning
                yield from cursor.until(ends, text.add)
                self.in_reasoning = False
            yield from cursor.take(end)
            header = None

    def _parse_call_message(
        self, call_format: CallFormat, header: str, text: "_TextTrimmer", body: Cursor
    ) -> Parse[None]:
        body.unread(header + MESSAGE)
        start = body.position()
        if (yield from call_format.parse(body, self._syntax.schemas, self)):
            text.reset_after_call()
            return
        body.rewind(start)
        body.advance(len(header + MESSAGE))
        yield from body.until((), text.add)


def _may_be_call(header: str, schemas: Schemas) -> bool:
    return (recipient := recipient_of(header)) in schemas or recipient not in ("", "self", "user", "assistant")


def _parse_up_to(cursor: Cursor, ends: tuple[str, ...], parse: Callable[[Cursor], Parse[Result]]) -> Parse[Result]:
    """Parses the text before the first of `ends` with a cursor of its own, so an unfinished call cannot run past it."""
    inner, results = Cursor(), list[Result]()

    def run() -> Parse[None]:
        results.append((yield from parse(inner)))

    def feed(chunk: str) -> None:
        inner.push(chunk)
        next(coroutine, None)

    coroutine = run()
    yield from cursor.until(ends, feed)
    inner.end()
    next(coroutine, None)
    return results[0]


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
        if not text:
            return
        text = self.pending_space + text
        ready = text.rstrip() if self.trims_end or (self._after_markup and text.isspace()) else text
        self.pending_space = text[len(ready) :]
        if ready:
            self._sink(ready.lstrip("\n") if self._after_markup else ready)
            self._after_markup, self.last_character = False, ready[-1]

    def start_paragraph(self) -> None:
        """Separates the next text, if any comes, from the text before it."""
        if self.last_character:
            self.pending_space = "\n\n"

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
    found = BufferedCalls()
    while (yield from cursor.peek(*call_format.starts)):
        known = len(found.calls)
        yield from call_format.parse(cursor, schemas, found)
        added = found.calls[known:]
        if not added or not all(call.is_complete and call.name in schemas for call in added):
            return []
        yield from cursor.skip_space()
    return found.calls if (yield from cursor.at_end()) else []
