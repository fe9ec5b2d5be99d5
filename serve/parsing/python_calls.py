"""LFM2's tool calls: a Python list of calls with keyword arguments. A value is a literal of Python or of JSON.

<|tool_call_start|>[grep(text='TODO', exact=True), date()]<|tool_call_end|>
"""

import re
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from luce.serve.chat.conversation import Call
from luce.serve.chat.json_text import as_json
from luce.serve.parsing.calls import FORBIDDEN_IN_NAMES, CallFormat, CallSink
from luce.serve.parsing.cursor import Cursor, Parse, Sink
from luce.serve.parsing.list_calls import parse_list
from luce.serve.parsing.python_grammar import DELIMITERS, python_rules
from luce.serve.parsing.values import typed_json

OPEN, CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
_QUOTES = ('"', "'")
_JSON_BRACKETS = {"(": "[", ")": "]", "[": "[", "]": "]", "{": "{", "}": "}"}
_OPENING = "([{"
_AFTER_STRING = (",", ":", ")", "]", "}")
_ESCAPES = dict(zip("abfnrtv\\\"'/\n", [*"\a\b\f\n\r\t\v\\\"'/", ""], strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def _parse_call(cursor: Cursor, sink: CallSink) -> Parse[bool]:
    yield from cursor.skip_space()
    pieces: list[str] = []
    if (yield from cursor.until((*DELIMITERS, *FORBIDDEN_IN_NAMES), pieces.append)) != "(" or not pieces:
        return False
    cursor.advance(1)
    sink.open_call("".join(pieces))
    sink.arguments("{")
    separator = ""
    while not (yield from cursor.take_spaced(")")):
        yield from cursor.skip_space()
        pieces.clear()
        if (yield from cursor.until(("=", "(", ")", ",", '"'), pieces.append)) != "=":
            return True  # the call stays truncated, as does one with a positional argument
        cursor.advance(1)
        sink.arguments(f"{separator}{as_json(''.join(pieces).strip())}: ")
        if not (yield from _parse_value(cursor, sink.arguments)):
            return True
        yield from cursor.take(",")
        separator = ", "
    sink.arguments("}")
    sink.close_call()
    return True


def _parse_value(cursor: Cursor, sink: Sink) -> Parse[bool]:
    """Streams one argument's value as JSON, up to the `,` or `)` after it. Returns False if the reply ends first."""
    depth, pieces, comma = 0, list[str](), ""
    while marker := (yield from cursor.until((*_QUOTES, *_JSON_BRACKETS, ",", ":"), pieces.append)):
        if word := "".join(pieces).strip():
            sink(comma + (as_json(word) if marker == ":" else typed_json(word, frozenset())))
            comma = ""
        pieces.clear()
        if not depth and marker in _AFTER_STRING:
            return marker in ",)"
        cursor.advance(1)
        if marker in _QUOTES:
            sink(comma + '"')
            if not (yield from _parse_rest_of_string(cursor, marker, sink)):
                return False
            sink('"')
        elif marker in _JSON_BRACKETS:
            depth += 1 if marker in _OPENING else -1
            sink((comma if marker in _OPENING else "") + _JSON_BRACKETS[marker])
        elif marker == ":":
            sink(": ")
        # A comma waits for the next item, because Python allows one after the last item and JSON does not.
        comma = ", " if marker == "," else ""
    return False


def _parse_rest_of_string(cursor: Cursor, quote: str, sink: Sink) -> Parse[bool]:
    """LFM2.5's template escapes no quotes, so a quote ends the string only if a delimiter follows it."""

    def write(text: str) -> None:
        sink(as_json(text)[1:-1])

    while marker := (yield from cursor.until((quote, "\\"), write)):
        cursor.advance(1)
        if marker != quote:
            sink((yield from _parse_escape(cursor)))
            continue
        start = cursor.position()
        yield from cursor.skip_space()
        if (yield from cursor.peek(*_AFTER_STRING)):
            return True
        cursor.rewind(start)
        write(quote)
    return False


def _parse_escape(cursor: Cursor) -> Parse[str]:
    """Returns the JSON for the escape whose backslash was consumed. An unknown escape keeps it, as in Python."""
    start = cursor.position()
    letter = yield from cursor.take(*_ESCAPES, *_HEX_DIGITS)
    if letter in _ESCAPES:
        return as_json(_ESCAPES[letter])[1:-1]
    digits = ""
    while letter and len(digits) < _HEX_DIGITS[letter] and not (yield from cursor.at_end()):
        digits += cursor.advance(1) or " "
    if letter and re.fullmatch(f"[0-9a-fA-F]{{{_HEX_DIGITS[letter]}}}", digits):
        if (code := int(digits, 16)) <= 0xFFFF:
            return f"\\u{code:04x}"  # this may be half of a surrogate pair, which only JSON's parser can join
        if code <= sys.maxunicode:
            return chr(code)
    cursor.rewind(start)
    return "\\\\"


def _opening(name: str | None) -> str:
    # The text stops before `[` and `(`, because tokenizers merge them with the name after them.
    return f"{OPEN}[{name}" if name else OPEN


def _write(calls: Sequence[Call]) -> str:
    def literal(value: Any) -> str:
        return repr(value) if value is None or isinstance(value, bool) else as_json(value)

    def text(call: Call) -> str:
        arguments = {"arguments": call.arguments} if isinstance(call.arguments, str) else call.arguments
        return f"{call.name}({', '.join(f'{key}={literal(value)}' for key, value in arguments.items())})"

    return f"{OPEN}[{', '.join(map(text, calls))}]{CLOSE}"


PYTHON_CALLS = CallFormat(
    "lfm2-python",
    (OPEN,),
    partial(parse_list, OPEN, CLOSE, _parse_call),
    _opening,
    python_rules,
    renders_raw_arguments=False,
    closer=CLOSE,
    separator=", ",
    control_tags=(OPEN, CLOSE),
    name_delimiters=DELIMITERS,
    around_calls=(f"{OPEN}[", f"]{CLOSE}"),
    write=_write,
    cues=("List of tools: ",),
)
