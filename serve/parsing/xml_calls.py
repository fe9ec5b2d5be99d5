r"""The XML-like tool calls: those of Qwen3.5, Qwen3-Coder and Nemotron 3, of Laguna and GLM-4.6, and of GLM-4.7.

    <tool_call>\n<function=grep>\n<parameter=text>\nTODO\n</parameter>\n</function>\n</tool_call>
    <tool_call>grep\n<arg_key>text</arg_key>\n<arg_value>TODO</arg_value>\n</tool_call>
    <tool_call>grep<arg_key>text</arg_key><arg_value>TODO</arg_value></tool_call>

In Qwen's format, one newline on each side of a value is markup.
Values are untyped in all of them, so their types come from the tool's schema.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from luce.serve.chat.json_text import as_json
from luce.serve.parsing.calls import OPEN, CallFormat, CallSink, Schemas, parse_name
from luce.serve.parsing.cursor import Cursor, Parse, Sink
from luce.serve.parsing.tags import Tags
from luce.serve.parsing.values import NULLS, parameter_types, typed_json
from luce.serve.parsing.xml_grammar import xml_rules

# Parses what follows a parameter's key, given the JSON types that the schema allows. Returns False if it is cut off.
ParseValue = Callable[[Tags, Cursor, frozenset[str], CallSink], Parse[bool]]


def parse_xml_call(
    tags: Tags, cursor: Cursor, schemas: Schemas, sink: CallSink, parse_value: ParseValue | None = None
) -> Parse[bool]:
    parse_value = parse_value or parse_untyped_value
    yield from cursor.take(tags.opener)
    if not (yield from cursor.take_spaced(*tags.before_name.split())):
        return False
    if not (name := (yield from parse_name(cursor, tags.after_name.strip()))):
        return False
    yield from cursor.skip_space()
    if not (yield from cursor.peek(*tags.after_a_value)):
        return False
    sink.open_call(name)
    sink.arguments("{")  # sent at once, because clients treat a call with no text as one with no arguments
    separator = ""
    while (marker := (yield from cursor.take(*tags.after_a_value))) == tags.before_key:
        if (key := (yield from parse_name(cursor, tags.after_key))) is None:
            break
        sink.arguments(f"{separator}{as_json(key)}: ")
        if not (yield from parse_value(tags, cursor, parameter_types(schemas.get(name, {}), key), sink)):
            break
        separator = ", "
    else:
        sink.arguments("}")
        if marker != tags.closer:
            yield from cursor.take_spaced(tags.closer)
        sink.close_call()
        return True
    yield from cursor.until((), lambda _: None)  # the call stays truncated
    return True


def parse_untyped_value(tags: Tags, cursor: Cursor, types: frozenset[str], sink: CallSink) -> Parse[bool]:
    """A string is streamed while it is generated, so that a call that writes a whole file does not look like a hang."""
    if tags.before_value == "\n":
        yield from cursor.take("\n")
    yield from cursor.take_spaced(*tags.before_value.split())
    is_string = types == {"string"}
    if types == {"string", "null"}:
        is_string = not (yield from cursor.peek(*(null + end for null in NULLS for end in tags.value_ends)))
    if is_string:
        sink.arguments('"')
        is_complete = yield from parse_to_value_end(tags, cursor, lambda text: sink.arguments(as_json(text)[1:-1]))
        if is_complete:
            sink.arguments('"')
    else:
        pieces: list[str] = []
        if is_complete := (yield from parse_to_value_end(tags, cursor, pieces.append)):
            sink.arguments(typed_json("".join(pieces), types))
    return is_complete


def parse_to_value_end(tags: Tags, cursor: Cursor, sink: Sink) -> Parse[bool]:
    """A value may contain its own closing tag, so the tag ends the value only if more of the call's markup follows."""
    while end := (yield from cursor.until(tags.value_ends, sink)):
        start = cursor.position()
        cursor.advance(len(end))
        yield from cursor.skip_space()
        if (yield from cursor.peek(*tags.after_a_value)):
            return True
        cursor.rewind(start)
        sink(cursor.advance(len(end)))
    return False


def _opening(tags: Tags, tool: str | None) -> str:
    # Without a name, the text stops before the `=`, because tokenizers merge `=` with the name after it.
    return tags.head(tool) if tool else OPEN + tags.before_name.removesuffix("=")


def _format(name: str, tags: Tags) -> CallFormat:
    starts, rules = (OPEN, *tags.before_name.split()), partial(xml_rules, tags)
    parse, opening = partial(parse_xml_call, tags), partial(_opening, tags)
    return CallFormat(name, starts, parse, opening, rules, renders_raw_arguments=False)


XML_CALLS = _format(
    "qwen-xml", Tags("\n<function=", ">\n", "<parameter=", ">", "\n", "\n</parameter>\n", "</function>\n")
)
LAGUNA_CALLS = _format("laguna", Tags("", "\n", "<arg_key>", "</arg_key>", "\n<arg_value>", "</arg_value>\n", ""))
# One parser reads both, so they share a name. Only the grammar and a forced call differ in their newlines.
GLM_CALLS = replace(
    _format("laguna", Tags("", "", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "")), separator=""
)
