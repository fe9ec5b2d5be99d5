r"""The tool calls that are a message of their own, addressed to the tool. messages.py describes the messages.

Harmony names the recipient after the channel or before it, and the body is the arguments:

    <|channel|>commentary to=functions.grep <|constrain|>json<|message|>{"text": "TODO"}
     to=functions.grep<|channel|>commentary json<|message|>{"text": "TODO"}

Muse Glimmer's body is XML, with untyped values:

     to=grep<|message|><atem:function_calls>\n<atem:invoke name="grep">\n
    <atem:parameter name="text">TODO</atem:parameter>\n</atem:invoke>\n</atem:function_calls>
"""

from luce.serve.chat.conversation import Json
from luce.serve.parsing.calls import FORBIDDEN_IN_NAMES, CallFormat, CallSink, Schemas, arguments_rule, lark_literal
from luce.serve.parsing.cursor import Cursor, Parse
from luce.serve.parsing.json_calls import parse_json_object
from luce.serve.parsing.messages import CHANNEL, CONSTRAIN, MESSAGE, parse_header, recipient_of
from luce.serve.parsing.reasoning import GLIMMER, HARMONY
from luce.serve.parsing.tags import Tags
from luce.serve.parsing.xml_calls import parse_xml_call
from luce.serve.parsing.xml_grammar import xml_rules

_NAMESPACE = "functions"
_HARMONY_OPENER = f"{CHANNEL}commentary to={_NAMESPACE}"
_ATEM = Tags(
    '\n<atem:invoke name="',
    '">\n',
    '<atem:parameter name="',
    '">',
    "",
    "</atem:parameter>\n",
    "</atem:invoke>\n",
    "<atem:function_calls>",
    "</atem:function_calls>",
)


def _parse_harmony(cursor: Cursor, _: Schemas, sink: CallSink) -> Parse[bool]:
    header, _text = yield from parse_header(cursor, HARMONY.closer)
    name = recipient_of(header).removeprefix(f"{_NAMESPACE}.")
    yield from cursor.skip_space()
    if not name or set(name) & set(FORBIDDEN_IN_NAMES) or not (yield from cursor.peek("{")):
        return False
    sink.open_call(name)
    if (yield from parse_json_object(cursor, sink.arguments)):
        sink.close_call()
    return True


def _harmony_opening(name: str | None) -> str:
    # Without a name, the text stops before the `.`, because the tokenizer merges `.` with the name after it.
    return f"{_HARMONY_OPENER}.{name} {CONSTRAIN}json{MESSAGE}" if name else _HARMONY_OPENER


def _harmony_rules(rule: str, name: str, schema: Json | None) -> str:
    def literal(text: str) -> str:
        return lark_literal(text, HARMONY.control_tags)

    routes = (f"{_HARMONY_OPENER}.{name}", f" to={_NAMESPACE}.{name}{CHANNEL}commentary")
    content_types = (f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json")
    header = f"({' | '.join(map(literal, routes))}) ({' | '.join(map(literal, content_types))})? {literal(MESSAGE)}"
    return f"{rule}: {header} {rule}_json\n" + arguments_rule(f"{rule}_json", schema)


def _parse_glimmer(cursor: Cursor, schemas: Schemas, sink: CallSink) -> Parse[bool]:
    """One message may invoke several tools. Each `invoke` names its own."""
    yield from parse_header(cursor, GLIMMER.closer)
    yield from cursor.skip_space()
    has_call = False
    while (yield from parse_xml_call(_ATEM, cursor, schemas, sink)):
        has_call = True
        yield from cursor.skip_space()
    return has_call


def _glimmer_opening(name: str | None) -> str:
    return f" to={name}{MESSAGE}{_ATEM.head(name)}" if name else " to"


def _glimmer_rules(rule: str, name: str, schema: Json | None) -> str:
    header = lark_literal(f" to={name}{MESSAGE}", GLIMMER.control_tags)
    return f"{rule}: {header} {rule}_body\n" + xml_rules(_ATEM, f"{rule}_body", name, schema)


HARMONY_CALLS = CallFormat(
    "harmony",
    (_HARMONY_OPENER,),
    _parse_harmony,
    _harmony_opening,
    _harmony_rules,
    renders_raw_arguments=False,
    closer="",
    separator=HARMONY.closing,
    control_tags=HARMONY.control_tags,
    name_delimiters=" ",
)
GLIMMER_CALLS = CallFormat(
    "muse-glimmer",
    (_ATEM.opener,),
    _parse_glimmer,
    _glimmer_opening,
    _glimmer_rules,
    renders_raw_arguments=False,
    closer=_ATEM.closer,
    separator=GLIMMER.closing,
    control_tags=GLIMMER.control_tags,
    name_delimiters=" ",
)
