"""The formats that put all of a reply's calls in one list, after one tag. In these, the items are JSON objects:

Mistral Nemo      [TOOL_CALLS][{"name": "grep", "arguments": {"text": "TODO"}, "id": "a1b2c3d4e"}]
Granite 3         <|tool_call|>[{"name": "grep", "arguments": {"text": "TODO"}}]
Phi-4-mini        <|tool_call|>[{"name": "grep", "arguments": {"text": "TODO"}}]<|/tool_call|>
Nemotron Nano 2   <TOOLCALL>[{"name": "grep", "arguments": {"text": "TODO"}}]</TOOLCALL>
FireFunction 2    functools[{"name": "grep", "arguments": {"text": "TODO"}}]
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from luce.serve.chat.conversation import Call, Json
from luce.serve.chat.json_text import as_json
from luce.serve.parsing.calls import CallFormat, CallSink, Schemas, arguments_rule
from luce.serve.parsing.cursor import Cursor, Parse
from luce.serve.parsing.json_calls import json_call_text, parse_json_call
from luce.serve.parsing.mistral_calls import CALL_ID_REGEX, TOOL_CALLS

ParseItem = Callable[[Cursor, CallSink], Parse[bool]]


class ListSink:
    """Closes a call only when the next one opens or the list ends.

    A reply that may have one call stops when that call closes. Its tokens must then hold the end of the list.
    """

    def __init__(self, sink: CallSink) -> None:
        self._sink = sink
        self.has_calls = self.is_complete = False

    def open_call(self, name: str) -> None:
        self.flush()
        self.has_calls = True
        self._sink.open_call(name)

    def arguments(self, text: str) -> None:
        self._sink.arguments(text)

    def close_call(self) -> None:
        self.is_complete = True

    def flush(self) -> None:
        if self.is_complete:
            self._sink.close_call()
        self.is_complete = False


def parse_list(
    opener: str, closer: str, parse_item: ParseItem, cursor: Cursor, _: Schemas, sink: CallSink
) -> Parse[bool]:
    yield from cursor.take(opener)
    calls, before_item = ListSink(sink), "["
    while (yield from cursor.take_spaced(before_item)):
        start, before_item = cursor.position(), ","
        if not (yield from parse_item(cursor, calls)):
            cursor.rewind(start)
            break
        if not calls.is_complete:
            yield from cursor.until((), lambda _: None)  # the call stays truncated
    if calls.has_calls:
        for tag in filter(None, ("]", closer)):
            yield from cursor.take_spaced(tag)
        calls.flush()
    return calls.has_calls


def _item_opening(name: str | None) -> str:
    return '{"name": "' + (f'{name}", "arguments":' if name else "")


def _opening(opener: str, name: str | None) -> str:
    return f"{opener}[{_item_opening(name)}"


def _rules(after_arguments: str, rule: str, name: str, schema: Json | None) -> str:
    arguments = arguments_rule(f"{rule}_json", schema)
    return f'{rule}: {as_json(_item_opening(name) + " ")} {rule}_json {after_arguments} "}}"\n{arguments}'


def _write(opener: str, closer: str, calls: Sequence[Call]) -> str:
    return f"{opener}[{', '.join(map(json_call_text, calls))}]{closer}"


def _format(name: str, opener: str, closer: str, cues: tuple[str, ...] = ()) -> CallFormat:
    return CallFormat(
        name,
        (opener, '[{"name"'),  # small models often leave the tag out
        partial(parse_list, opener, closer, parse_json_call),
        partial(_opening, opener),
        partial(_rules, ""),
        renders_raw_arguments=False,
        closer=closer,
        separator=", ",
        control_tags=tuple(filter(None, (opener, closer))),
        around_calls=(f"{opener}[", f"]{closer}"),
        write=partial(_write, opener, closer),
        cues=cues,
    )


_OPTIONAL_ID = f"""({as_json(', "id": "')} {CALL_ID_REGEX} {as_json('"')})?"""
MISTRAL_LIST_CALLS = replace(
    _format("mistral-json", TOOL_CALLS, ""), grammar_rules=partial(_rules, _OPTIONAL_ID), writes_ids=True
)
GRANITE3_CALLS = _format("granite3-json", "<|tool_call|>", "", cues=("<|tool_call|>", "JSON list"))
PHI4_CALLS = _format("phi4-json", "<|tool_call|>", "<|/tool_call|>", cues=("<|tool|>", "<|/tool|>"))
NEMOTRON2_CALLS = _format("nemotron2-json", "<TOOLCALL>", "</TOOLCALL>")
# The tag is also the name of a Python module, so only the bracket after it starts a call.
FIREFUNCTION_CALLS = replace(
    _format("firefunction-json", "functools", ""), starts=("functools[", '[{"name"'), control_tags=(), padding=" "
)
