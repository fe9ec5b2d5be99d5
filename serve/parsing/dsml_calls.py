r"""DSML, the tool calls of DeepSeek V4 and V4.1. One block holds all of a reply's calls:

    \n\n<|DSML|tool_calls>\n<|DSML|invoke name="grep">\n
    <|DSML|parameter name="text" string="true">TODO</|DSML|parameter>\n
    <|DSML|parameter name="limit" string="false">5</|DSML|parameter>\n
    </|DSML|invoke>\n</|DSML|tool_calls>

`|DSML|`, whose real bars are full-width, is a control token. The rest of each tag is ordinary text.
V4.1 writes a space after that token, and names the block `calls`.
"""

from functools import partial

from luce.models.text.special_tokens import DSML
from luce.serve.chat.conversation import Json
from luce.serve.chat.json_text import as_json, json_object
from luce.serve.parsing.calls import CallFormat, CallSink, Schemas
from luce.serve.parsing.cursor import Cursor, Parse
from luce.serve.parsing.list_calls import ListSink
from luce.serve.parsing.tags import Tags
from luce.serve.parsing.values import typed_json
from luce.serve.parsing.variants import json_type, text_terminal
from luce.serve.parsing.xml_calls import parse_to_value_end, parse_untyped_value, parse_xml_call
from luce.serve.parsing.xml_grammar import XmlParameters

_STRING, _JSON = ' string="true">', ' string="false">'
_END_TAG = "</"


def _parse_block(tags: Tags, opener: str, closer: str, cursor: Cursor, schemas: Schemas, sink: CallSink) -> Parse[bool]:
    """The block's own tags may be missing, since the control token already tells an `invoke` from text."""
    yield from cursor.take(opener)
    calls = ListSink(sink)
    while True:
        start = cursor.position()
        yield from cursor.skip_space()
        is_invoke = yield from cursor.peek(tags.opener)
        if not (is_invoke and (yield from parse_xml_call(tags, cursor, schemas, calls, _parse_value))):
            cursor.rewind(start)
            break
    if calls.has_calls:
        yield from cursor.take_spaced(closer)
        calls.flush()
    return calls.has_calls


def _parse_value(tags: Tags, cursor: Cursor, types: frozenset[str], sink: CallSink) -> Parse[bool]:
    """The attribute gives the value's type. The schema decides only if the attribute is missing or cannot be right."""
    if not (attribute := (yield from cursor.take(_STRING, _JSON, ">"))):
        return False
    if attribute == _STRING and (not types or "string" in types):
        types = frozenset({"string"})
    if attribute != _JSON:
        return (yield from parse_untyped_value(tags, cursor, types, sink))
    pieces: list[str] = []
    if not (yield from parse_to_value_end(tags, cursor, pieces.append)):
        return False
    text = "".join(pieces)
    is_quoted = text.lstrip().startswith('"') and len(parsed := json_object(f'{{"": {text}}}') or {}) == 1
    sink.arguments(as_json(parsed[""]) if is_quoted else typed_json(text, types))
    return True


class _DsmlParameters(XmlParameters):
    def sequence(self, variant: Json) -> str:
        """V4.1 writes a blank line in a call that has no arguments."""
        blank = self.literal(f"\n{self.tags.closer}")
        return super().sequence(variant) + ("" if variant.get("required") else f" | {blank}")

    def value(self, schema: object, _: frozenset[str]) -> str:
        """A string may hold any text, because only the control token ends it.

        llguidance's lexer is greedy, so the `</` before that token must be part of the string's terminal.
        """
        variants, choices = self.variants.of(schema), []
        if strings := [variant for variant in variants if variant["type"] == "string"]:
            text = self.rules.terminal(f"({text_terminal(strings)}) {as_json(_END_TAG)}")
            choices.append(f"{as_json(_STRING)} {text}")
        if others := {json_type(variant) for variant in variants} - {"string"}:
            choices.append(f"{as_json(_JSON)} {self.json(schema, others)} {as_json(_END_TAG)}")
        return f"({' | '.join(choices)}) {self.literal(self.tags.after_value.removeprefix(_END_TAG))}"


def _rules(tags: Tags, rule: str, name: str, schema: Json | None) -> str:
    """The newline belongs to the call. As a separator, the greedy lexer would take it for the start of `\\n</`."""
    invoke = _DsmlParameters(tags, f"{rule}_invoke", schema or {}).call_rules(name)
    return f'{rule}: {rule}_invoke "\\n"\n{invoke}'


def _opening(tags: Tags, opener: str, name: str | None) -> str:
    return f"{opener}\n{tags.head(name) if name else tags.opener}"


def _format(name: str, space: str, block: str) -> CallFormat:
    start, end = f"<{DSML}{space}", f"{_END_TAG}{DSML}{space}"
    opener, closer = f"{start}{block}>", f"{end}{block}>"
    tags = Tags(
        before_name="",
        after_name='">\n',
        before_key=f'{start}parameter name="',
        after_key='"',
        before_value="",
        after_value=f"{end}parameter>\n",
        last="",
        opener=f'{start}invoke name="',
        closer=f"{end}invoke>",
        control_tags=(DSML,),
    )
    return CallFormat(
        name,
        (f"<{DSML}",),
        partial(_parse_block, tags, opener, closer),
        partial(_opening, tags, opener),
        partial(_rules, tags),
        renders_raw_arguments=False,
        closer=closer,
        separator="",
        control_tags=tags.control_tags,
        name_delimiters=DSML[0],
        around_calls=(f"{opener}\n", closer),
        padding="\n\n",
    )


DSML_V4_CALLS = _format("dsml-v4", "", "tool_calls")
DSML_V41_CALLS = _format("dsml-v4.1", " ", "calls")
