r"""The tool calls that are JSON objects.

Hermes, Qwen2.5, Qwen3 and SmolLM3 put the object between tags:

    <tool_call>\n{"name": "grep", "arguments": {"text": "TODO"}}\n</tool_call>

Llama 3.1 to 3.3 write it bare. They may sample <|python_tag|> first, which is a control token and so has no text:

    {"name": "grep", "parameters": {"text": "TODO"}}
"""

from collections.abc import Sequence

from luce.serve.chat.conversation import Call, Json
from luce.serve.chat.json_text import as_json, json_object
from luce.serve.parsing.calls import (
    CLOSE,
    FORBIDDEN_IN_NAMES,
    OPEN,
    CallFormat,
    CallSink,
    Schemas,
    arguments_rule,
    parse_name,
)
from luce.serve.parsing.cursor import Cursor, Parse, Sink

_CONTROL_CHARACTERS = {code: as_json(chr(code))[1:-1] for code in range(0x20)}


def json_call_text(call: Call) -> str:
    arguments = call.arguments if isinstance(call.arguments, str) else as_json(call.arguments)
    return f'{{"name": {as_json(call.name)}, "arguments": {arguments}}}'


def hermes_text(calls: Sequence[Call]) -> str:
    return "\n".join(f"{OPEN}\n{json_call_text(call)}\n{CLOSE}" for call in calls)


def parse_json_call(cursor: Cursor, sink: CallSink, closer: str = "") -> Parse[bool]:
    """Parses an object that has the tool's name and its arguments."""
    start = cursor.position()
    name = yield from _parse_leading_name(cursor)
    return (yield from _parse_rest_of_call(cursor, start, name, sink, closer))


def _parse_hermes(cursor: Cursor, _: Schemas, sink: CallSink) -> Parse[bool]:
    yield from cursor.take(OPEN)
    return (yield from parse_json_call(cursor, sink, CLOSE))


def _parse_llama(cursor: Cursor, schemas: Schemas, sink: CallSink) -> Parse[bool]:
    """No tag announces the call, so an object that does not name a declared tool is an answer in JSON."""
    start = cursor.position()
    name = yield from _parse_leading_name(cursor)
    return name in schemas and (yield from _parse_rest_of_call(cursor, start, name, sink))


def _parse_leading_name(cursor: Cursor) -> Parse[str | None]:
    if not (yield from cursor.take_spaced("{")):
        return None
    yield from cursor.take_spaced('"type"', ":", '"function"', ",")  # Llama often copies this from the tool's schema
    if not (yield from cursor.take_spaced('"name"', ":", '"')):
        return None
    return (yield from parse_name(cursor, '"'))


def _parse_rest_of_call(cursor: Cursor, start: int, name: str | None, sink: CallSink, closer: str = "") -> Parse[bool]:
    """Streams the arguments if they directly follow the name. Otherwise parses the whole object again from `start`."""
    if name and (yield from _parse_arguments_key(cursor)):
        sink.open_call(name)
        if not (yield from parse_json_object(cursor, sink.arguments)):
            return True  # the call stays truncated
        if (yield from cursor.take_spaced(",", '"id"', ":", '"')):  # Mistral's; the client gets luce's own id
            yield from _parse_rest_of_string(cursor, lambda _: None)
        yield from cursor.take_spaced("}")
    else:
        cursor.rewind(start)
        if not (yield from _parse_irregular_call(cursor, sink)):
            return False
    if closer:
        yield from cursor.take_spaced(closer)
    sink.close_call()
    return True


def _parse_arguments_key(cursor: Cursor) -> Parse[bool]:
    for key in ('"arguments"', '"parameters"'):
        if (yield from cursor.take_spaced(",", key, ":")):
            yield from cursor.skip_space()
            return bool((yield from cursor.peek("{")))
    return False


def _parse_irregular_call(cursor: Cursor, sink: CallSink) -> Parse[bool]:
    """Parses a call whose arguments come before its name, are missing, or are quoted as a string."""
    pieces: list[str] = []
    yield from cursor.skip_space()
    if not (yield from cursor.peek("{")) or not (yield from parse_json_object(cursor, pieces.append)):
        return False
    call = json_object("".join(pieces)) or {}
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json_object(arguments)
    is_valid_name = isinstance(name, str) and name and not set(name) & set(FORBIDDEN_IN_NAMES)
    if not is_valid_name or not isinstance(arguments, dict):
        return False
    sink.open_call(str(name))
    sink.arguments(as_json(arguments))
    return True


def parse_json_object(cursor: Cursor, sink: Sink) -> Parse[bool]:
    """Streams the JSON object at the cursor to the sink. Returns False if the reply ends inside the object."""
    depth = 0
    while marker := (yield from cursor.until(("{", "}", '"'), sink)):
        sink(cursor.advance(1))
        if marker == '"':
            yield from _parse_rest_of_string(cursor, sink)
            continue
        depth += 1 if marker == "{" else -1
        if depth == 0:
            return True
    return False


def _parse_rest_of_string(cursor: Cursor, sink: Sink) -> Parse[None]:
    """Escapes the raw line breaks and tabs that models write inside strings, which JSON does not allow."""
    while marker := (yield from cursor.until(('"', "\\"), lambda text: sink(text.translate(_CONTROL_CHARACTERS)))):
        sink(cursor.advance(1))
        if marker == '"' or (yield from cursor.at_end()):
            return
        sink(cursor.advance(1))


def _hermes_opening(name: str | None) -> str:
    return f'{OPEN}\n{{"name": "' + (f'{name}", "arguments":' if name else "")


def _llama_opening(name: str | None) -> str:
    return '{"name": "' + (f'{name}", "parameters":' if name else "")


def _hermes_rules(rule: str, name: str, schema: Json | None) -> str:
    return _rules(rule, [_hermes_opening(name) + " "], schema, f"}}\n{CLOSE}")


def _llama_rules(rule: str, name: str, schema: Json | None) -> str:
    """The opening is split into JSON's own lexemes. llguidance's greedy lexer would otherwise block a JSON answer."""
    return _rules(rule, ["{", '"name"', ": ", as_json(name), ", ", '"parameters"', ": "], schema, "}")


def _rules(rule: str, opening: list[str], schema: Json | None, closing: str) -> str:
    arguments = arguments_rule(f"{rule}_json", schema)
    return f"{rule}: {' '.join(map(as_json, opening))} {rule}_json {as_json(closing)}\n{arguments}"


JSON_CALLS = CallFormat(
    "hermes-json",
    (OPEN,),
    _parse_hermes,
    _hermes_opening,
    _hermes_rules,
    renders_raw_arguments=True,
    write=hermes_text,
    cues=(OPEN, '"arguments"'),
)
LLAMA_CALLS = CallFormat(
    "llama3-json",
    ("{",),
    _parse_llama,
    _llama_opening,
    _llama_rules,
    renders_raw_arguments=False,
    closer="",
    optional_token="<|python_tag|>",
)
