r"""The calls of Qwen3.5, Qwen3.6 and Qwen3-Coder.

    <tool_call>\n<function=grep>\n<parameter=text>\nTODO\n</parameter>\n</function>\n</tool_call>

One newline on each side of a value is markup. Values have no types: those come from the tool's schema.
"""

from luce.serve.parsing.calls import CLOSE, OPEN, CallFormat, CallSink, Schemas, as_json, read_name
from luce.serve.parsing.cursor import Cursor, Reading, Sink
from luce.serve.parsing.values import NULLS, parameter_types, typed_json
from luce.serve.parsing.xml_grammar import xml_rules

_FUNCTION, _PARAMETER = "<function=", "<parameter="
_VALUE_ENDS = ("\n</parameter>", "</parameter>")
_AFTER_A_VALUE = (_PARAMETER, "</function>", CLOSE)


def _read(cursor: Cursor, schemas: Schemas, sink: CallSink) -> Reading[bool]:
    yield from cursor.take(OPEN)
    if not (yield from cursor.take_spaced(_FUNCTION)) or not (name := (yield from read_name(cursor, ">"))):
        return False
    yield from cursor.skip_space()
    if not (yield from cursor.peek(*_AFTER_A_VALUE)):
        return False
    sink.open_call(name)
    sink.arguments("{")  # at once, since clients take a call with no text for one with no arguments
    separator = ""
    while (mark := (yield from cursor.take(*_AFTER_A_VALUE))) == _PARAMETER:
        if (key := (yield from read_name(cursor, ">"))) is None:
            break
        sink.arguments(f"{separator}{as_json(key)}: ")
        if not (yield from _read_value(cursor, parameter_types(schemas.get(name, {}), key), sink)):
            break
        separator = ", "
    else:
        sink.arguments("}")
        if mark != CLOSE:
            yield from cursor.take_spaced(CLOSE)
        sink.close_call()
        return True
    yield from cursor.until((), lambda _: None)  # the call stays cut off
    return True


def _read_value(cursor: Cursor, types: frozenset[str], sink: CallSink) -> Reading[bool]:
    """A string is passed on as it grows, so that writing a whole file does not look like a hang."""
    yield from cursor.take("\n")
    is_string = types == {"string"}
    if types == {"string", "null"}:
        is_string = not (yield from cursor.peek(*(null + end for null in NULLS for end in _VALUE_ENDS)))
    if is_string:
        sink.arguments('"')
        if is_whole := (yield from _read_to_value_end(cursor, lambda text: sink.arguments(as_json(text)[1:-1]))):
            sink.arguments('"')
    else:
        pieces: list[str] = []
        if is_whole := (yield from _read_to_value_end(cursor, pieces.append)):
            sink.arguments(typed_json("".join(pieces), types))
    return is_whole


def _read_to_value_end(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """A value may itself hold `</parameter>`, so that ends it only where the call's markup goes on."""
    while end := (yield from cursor.until(_VALUE_ENDS, sink)):
        start = cursor.place()
        cursor.advance(len(end))
        yield from cursor.skip_space()
        if (yield from cursor.peek(*_AFTER_A_VALUE)):
            return True
        cursor.rewind(start)
        sink(cursor.advance(len(end)))
    return False


def _opening(name: str | None) -> str:
    # Without a name it stops before the `=`, which tokenizers join to what follows.
    return f"{OPEN}\n{_FUNCTION}{name}>\n" if name else f"{OPEN}\n{_FUNCTION[:-1]}"


XML_CALLS = CallFormat("qwen-xml", (OPEN, _FUNCTION), _read, _opening, xml_rules, shows_raw_arguments=False)
