"""The parser finds the same reasoning, text and calls however the reply is split into chunks."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from luce.serve.output.transcript import Transcript
from luce.serve.parsing.gemma_calls import GEMMA_CALLS
from luce.serve.parsing.json_calls import JSON_CALLS, LLAMA_CALLS
from luce.serve.parsing.parser import OutputParser, OutputSyntax
from luce.serve.parsing.values import parameter_types, typed_json
from luce.serve.parsing.xml_calls import LAGUNA_CALLS, XML_CALLS
from support.chat_formats import json_call, laguna_call, llama_call, xml_call
from support.dialects import TOOLS
from support.parsing import chunked, parse, parse_every_way
from support.scripted import gemma_call

CALL, FOUND = xml_call("grep", text="TODO", limit=5), ("grep", {"text": "TODO", "limit": 5})
BARE = CALL.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
HERMES = json_call("grep", text="TODO", limit=5)
LLAMA = llama_call("grep", text="TODO", limit=5)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (" a <b> c\n", None),
        (f"<think>\nHm.\n</think>\n\n  Look.\n\n{CALL}\n{CALL}\n", [["Hm."], "  Look.", FOUND, FOUND]),
        ("<think>\n\n</think>\n\nYes.", ["Yes."]),
        ("Say <think> or </think>.", None),
        (f"<think>so word</think>{CALL}", [["so word"], FOUND]),
        (xml_call("date"), [("date", {})]),
        (xml_call("grep", text="  a\n\n\tb\n"), [("grep", {"text": "  a\n\n\tb\n"})]),
        (xml_call("grep", text="\n"), [("grep", {"text": "\n"})]),
        (xml_call("grep", text=""), [("grep", {"text": ""})]),
        (xml_call("grep", text="123", exact="True"), [("grep", {"text": "123", "exact": True})]),
        (xml_call("grep", text=(tagged := "a\n</parameter>\nb</tool_call>")), [("grep", {"text": tagged})]),
        (xml_call("grep", limit="many", other=[1]), [("grep", {"limit": "many", "other": [1]})]),
        ("<tool_call><function=grep><parameter=text>a</parameter></tool_call>", [("grep", {"text": "a"})]),
        (xml_call("rm", path="a"), [("rm", {"path": "a"})]),  # the client tells the model that there is no such tool
        # Stray calls that count
        (f"<think>Look.\n{CALL}", [["Look."], FOUND]),
        (f"<think>Look.\n{CALL}\n</think>\n\nWait.", [["Look."], "Wait.", FOUND]),
        (f"Look.\n{BARE}\n</tool_call>\n{BARE}\n", ["Look.", FOUND, FOUND]),
        (CALL.removesuffix("\n</tool_call>"), [FOUND]),
        (f"```\nnever closed\n{CALL}", ["```\nnever closed", FOUND]),
        # Calls that are only text
        (f"<think>{CALL} No.</think>Yes.", [[f"{CALL} No."], "Yes."]),
        (f"<think>Draft: {CALL}</think>{xml_call('date')}", [[f"Draft: {CALL}"], ("date", {})]),
        (f"<think>{(begun := '<tool_call><function=grep><parameter=text>a')}</think>b", [[begun], "b"]),
        ("Use <tool_call> with <function=grep> in it.", None),
        (f"{BARE} is how.", None),
        (BARE.replace("grep", "rm"), None),
        (f"So:\n```xml\n{CALL}\n```\n", None),
        (f"Write `{CALL}`.", None),
        (f"```\na\n```\n{CALL} ok", ["```\na\n```", FOUND, " ok"]),
        # Truncated calls
        (CALL[: CALL.index("DO")], [("grep", '{"text": "TO', "truncated")]),
        (CALL[: CALL.index("</function>")], [("grep", '{"text": "TODO", "limit": ', "truncated")]),
        ("<tool_call>\n<function=gr", None),
    ],
)  # fmt: skip
def test_xml_replies(text, parts):
    assert parse_every_way(text) == (parts or [text])


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"<think>\nHm.\n</think>\n\nLook.\n{HERMES}\n{HERMES}", [["Hm."], "Look.", FOUND, FOUND]),
        (json_call("grep", text='}"</tool_call>\\'), [("grep", {"text": '}"</tool_call>\\'})]),
        ('<tool_call>{"name":"grep","arguments":{"text":"a\n\tb"}}</tool_call>', [("grep", {"text": "a\n\tb"})]),
        ('<tool_call>{"arguments": {"limit": 1}, "name": "grep"}</tool_call>', [("grep", {"limit": 1})]),
        ('<tool_call>{"name": "grep", "arguments": "{\\"limit\\": 1}"}</tool_call>', [("grep", {"limit": 1})]),
        ('<tool_call>{"name": "date"}</tool_call>', [("date", {})]),
        ('<tool_call>{"name": "grep", "arguments": {"limit": 1,}}</tool_call>', [("grep", '{"limit": 1,}')]),
        (f"<think>Look. {HERMES}</think>", [["Look."], FOUND]),
        ('{"name": "grep", "arguments": {}}', None),
        ('<tool_call> holds {"name": 1}, or <tool_call>{"name": 1}</tool_call>', None),
        (HERMES[: HERMES.index("DO")], [("grep", '{"text": "TO', "truncated")]),
    ],
)
def test_json_replies(text, parts):
    assert parse_every_way(text, JSON_CALLS) == (parts or [text])


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (LLAMA, [FOUND]),
        (f"\n{LLAMA}\n", [FOUND]),
        ('{"type": "function", "name": "grep", "parameters": {"limit": 1}}', [("grep", {"limit": 1})]),
        ('{\n  "name": "grep",\n  "arguments": {"limit": 1}\n}', [("grep", {"limit": 1})]),
        ('{"name": "grep", "parameters": "{\\"limit\\": 1}"}', [("grep", {"limit": 1})]),
        ('{"name": "date"}', [("date", {})]),
        (f"Look. {LLAMA}", ["Look.", FOUND]),
        (LLAMA[: LLAMA.index("DO")], [("grep", '{"text": "TO', "truncated")]),
        # These are text, because only a declared tool's name and the position tell a call from an answer.
        ('{"name": "Ada", "parameters": {}}', None),
        ('{"city": {"name": "grep"}}', None),
        (f"Send {LLAMA} to search.", None),
        (f"```json\n{LLAMA}\n```", None),
        ("int main() { return {0}; }", None),
    ],
)
def test_bare_json_replies(text, parts):
    assert parse_every_way(text, LLAMA_CALLS) == (parts or [text])


def test_braces_in_text_are_streamed_without_waiting_for_their_end():
    transcript, text = Transcript(), 'Use {"key": [1, 2'
    OutputParser(OutputSyntax(call_format=LLAMA_CALLS, schemas=TOOLS), transcript).feed(text)
    assert "".join(event.text for event in transcript.take_events()[1:]) == text


@pytest.mark.parametrize(("call_format", "write"), [(LAGUNA_CALLS, laguna_call), (GEMMA_CALLS, gemma_call)])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"text": "\n 123 \n"},
        {"text": 'a</arg_value>b{"c":[', "exact": False},
        {"more": [1.5, {"a b": ["c"]}, None]},
    ],
)
def test_other_families_calls_are_parsed_as_written(call_format, write, arguments):
    assert parse_every_way(f"Look.\n{write('grep', **arguments)}", call_format) == ["Look.", ("grep", arguments)]


@pytest.mark.parametrize(
    ("call_format", "text", "parts"),
    [
        (LAGUNA_CALLS, "Use <tool_call> to call\nit.", None),
        (
            LAGUNA_CALLS,
            "<tool_call>grep\n<arg_key>text</arg_key>\n<arg_value>TO",
            [("grep", '{"text": "TO', "truncated")],
        ),
        (GEMMA_CALLS, "Look. call:grep{limit:1}", ["Look.", ("grep", {"limit": 1})]),
        (GEMMA_CALLS, "call:grep{limit:1} is how, or call:rm{}", None),
        (GEMMA_CALLS, "A call: with {braces}", None),
        (GEMMA_CALLS, '<|tool_call>call:grep{text:<|"|>TO', [("grep", '{"text": "TO', "truncated")]),
    ],
)
def test_other_families_stray_quoted_and_truncated_calls(call_format, text, parts):
    assert parse_every_way(text, call_format) == (parts or [text])


def test_reasoning_that_the_prompt_opened():
    assert parse_every_way("a <think>\n</think>\n\nb </think>", None, in_reasoning=True) == [
        ["a <think>"],
        "b </think>",
    ]


def test_stop_strings_cut_only_the_answers_text():
    text = f"<think>TODO</think>{CALL}a TODO {CALL}"
    assert parse_every_way(text, stops=["TODO"]) == [["TODO"], FOUND, "a "]


def test_a_long_string_is_streamed_as_it_grows():
    for call_format, call in (
        (XML_CALLS, xml_call),
        (JSON_CALLS, json_call),
        (LAGUNA_CALLS, laguna_call),
        (GEMMA_CALLS, gemma_call),
        (LLAMA_CALLS, llama_call),
    ):
        transcript, text = Transcript(), call("grep", text="a" * 99)
        OutputParser(OutputSyntax(call_format=call_format, schemas=TOOLS), transcript).feed(text[: text.rindex("aaa")])
        assert "".join(event.text for event in transcript.take_events()[1:]) == '{"text": "' + "a" * 96


OBJECT = {"type": "object"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"anyOf": [OBJECT, {"type": "null"}]}, '{"a": 1}', {"a": 1}),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "{}", {}),
        ({"$ref": "#/$defs/loop/anyOf/1"}, "{}", "{}"),
        ({"allOf": [{"$ref": "#/$defs/word"}]}, "true", "true"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": 1}, "1", 1),
        ({"type": "number"}, " 1.50 ", 1.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": {"odd": 1}, "anyOf": 3, "$ref": "#/no/where", "enum": "x"}, "a", "a"),
        (True, "2", 2),
    ],
)
def test_a_value_takes_its_type_from_the_schema(schema, text, value):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "string"}, OBJECT]}
    root = {"properties": {"a": schema}, "$defs": {"word": {"type": "string"}, "loop": loop}}
    [(_, arguments)] = parse_every_way(xml_call("f", a=text), schemas={"f": root})
    assert (
        repr(arguments) == repr({"a": value}) == repr({"a": json.loads(typed_json(text, parameter_types(root, "a")))})
    )


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=", "grep>", "</function>", "<parameter=text>"),
    *("<parameter=limit>", "</parameter>", "\n", " ", "a", "5", "`", "```", "<", "{", "}", '"', "\\", "é"),
    *('{"name": "grep", "arguments": {', "<tool_call>\n<function=grep>\n", CALL, BARE, HERMES, LLAMA),
]
fragments = st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join)
cuts = st.lists(st.integers(0, 400), max_size=12)


@settings(max_examples=500)
@given(
    fragments,
    cuts,
    st.sampled_from([XML_CALLS, JSON_CALLS, LLAMA_CALLS, None]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_any_chunking_of_anything_parses_the_same(text, offsets, call_format, in_reasoning, one_call, stops):
    options = {"in_reasoning": in_reasoning, "one_call": one_call, "stops": ["a\n", "5<"] if stops else []}
    whole = parse([text], call_format, **options)
    assert parse(chunked(text, offsets), call_format, **options) == parse(text, call_format, **options) == whole
    if call_format is XML_CALLS:
        assert all(isinstance(part[1], dict) for part in whole if isinstance(part, tuple) and len(part) == 2)
    if not stops and not any(isinstance(part, tuple) for part in whole):
        kept = "".join(part if isinstance(part, str) else part[0] for part in whole)
        assert without_markup(kept) == without_markup(text)


def without_markup(text):
    return "".join(text.replace("<think>", "").replace("</think>", "").split())


# The XML format has no escapes, so it cannot hold a value in which its own markup goes on after `</parameter>`.
strings = (st.text() | fragments).filter(
    lambda text: not any(part.lstrip()[:1] == "<" for part in text.split("</parameter>")[1:])
)
arguments = st.fixed_dictionaries({}, optional={"text": strings, "limit": st.integers(), "exact": st.booleans()})


@settings(max_examples=200)
@given(st.lists(arguments, min_size=1, max_size=3), cuts)
def test_any_arguments_come_back_exactly(calls, offsets):
    for call_format, write in (
        (XML_CALLS, xml_call),
        (JSON_CALLS, json_call),
        (LAGUNA_CALLS, laguna_call),
        (GEMMA_CALLS, gemma_call),
        (LLAMA_CALLS, llama_call),
    ):
        text = "Hm.\n</think>\n\nLook.\n\n" + "\n".join(write("grep", **call) for call in calls)
        parts = parse(chunked(text, offsets), call_format, in_reasoning=True)
        assert parts == [["Hm."], "Look.", *(("grep", call) for call in calls)]
