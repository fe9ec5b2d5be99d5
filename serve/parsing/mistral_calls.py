"""The tool calls of Devstral and Ministral 3, and those of Mistral Small 3.2, in which the model also writes an id:

    [TOOL_CALLS]grep[ARGS]{"text": "TODO"}
    [TOOL_CALLS]grep[CALL_ID]a1b2c3d4e[ARGS]{"text": "TODO"}

No tag ends a call. list_calls.py has the format of Mistral's earlier models.
"""

from functools import partial

from luce.serve.chat.conversation import Json
from luce.serve.parsing.calls import (
    CALL_ID_CHARACTERS,
    FORBIDDEN_IN_NAMES,
    CallFormat,
    CallSink,
    Schemas,
    arguments_rule,
    lark_literal,
)
from luce.serve.parsing.cursor import Cursor, Parse
from luce.serve.parsing.json_calls import parse_json_object

TOOL_CALLS, CALL_ID, ARGS = _TAGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
CALL_ID_REGEX = f"/[0-9A-Za-z]{{{CALL_ID_CHARACTERS}}}/"
_NAME_DELIMITERS = "[{"


def _parse(cursor: Cursor, _: Schemas, sink: CallSink) -> Parse[bool]:
    yield from cursor.take(TOOL_CALLS)
    pieces: list[str] = []
    yield from cursor.until(ends := (*_NAME_DELIMITERS, *FORBIDDEN_IN_NAMES), pieces.append)
    if (yield from cursor.take(CALL_ID)):
        yield from cursor.until(ends, lambda _: None)  # a sampled id need not be unique, so the client gets luce's
    yield from cursor.take(ARGS)
    yield from cursor.skip_space()
    if not (name := "".join(pieces).strip()) or not (yield from cursor.peek("{")):
        return False
    sink.open_call(name)
    if (yield from parse_json_object(cursor, sink.arguments)):
        sink.close_call()
    return True


def _opening(after_name: str, name: str | None) -> str:
    return TOOL_CALLS + (name + after_name if name else "")


def _rules(after_name: str, rule: str, name: str, schema: Json | None) -> str:
    head = lark_literal(_opening(after_name, name), _TAGS)
    if after_name == CALL_ID:
        head += f" {CALL_ID_REGEX} {lark_literal(ARGS, _TAGS)}"
    return f"{rule}: {head} {rule}_json\n" + arguments_rule(f"{rule}_json", schema)


def _format(name: str, after_name: str) -> CallFormat:
    return CallFormat(
        name,
        (TOOL_CALLS,),
        _parse,
        partial(_opening, after_name),
        partial(_rules, after_name),
        renders_raw_arguments=False,
        closer="",
        separator="",
        control_tags=_TAGS,
        name_delimiters=_NAME_DELIMITERS,
        writes_ids=after_name == CALL_ID,
    )


MISTRAL_CALLS = _format("mistral", ARGS)
MISTRAL_ID_CALLS = _format("mistral-ids", CALL_ID)
