"""Harmony, Muse Glimmer, Mistral, GLM, DSML and lists of calls are parsed alike however the reply is chunked."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from luce.serve.output.transcript import Transcript
from luce.serve.parsing.dsml_calls import DSML_V4_CALLS, DSML_V41_CALLS
from luce.serve.parsing.list_calls import GRANITE3_CALLS, MISTRAL_LIST_CALLS, NEMOTRON2_CALLS, PHI4_CALLS
from luce.serve.parsing.message_calls import GLIMMER_CALLS, HARMONY_CALLS
from luce.serve.parsing.mistral_calls import MISTRAL_CALLS, MISTRAL_ID_CALLS
from luce.serve.parsing.parser import OutputParser, OutputSyntax
from luce.serve.parsing.python_calls import PYTHON_CALLS
from luce.serve.parsing.reasoning import GLIMMER, HARMONY, MISTRAL_THINK, THINK_TAGS
from luce.serve.parsing.xml_calls import GLM_CALLS
from support import chat_formats
from support.chat_formats import CHAT_FORMATS, NEXT, glimmer_call, harmony_call, mistral_call
from support.dialects import TOOLS
from support.parsing import chunked, parse, parse_every_way

FOUND, DATE = ("grep", {"limit": 5}), ("date", {})
ANALYSIS, FINAL, END = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", f"<|end|>{NEXT}"
FORMATS = {
    chat_formats.GPT_OSS: (HARMONY_CALLS, HARMONY),
    chat_formats.GLIMMER: (GLIMMER_CALLS, GLIMMER),
    chat_formats.MINISTRAL: (MISTRAL_CALLS, MISTRAL_THINK),
    chat_formats.MISTRAL_SMALL: (MISTRAL_ID_CALLS, THINK_TAGS),
    chat_formats.MISTRAL_NEMO: (MISTRAL_LIST_CALLS, THINK_TAGS),
    chat_formats.NEMOTRON2: (NEMOTRON2_CALLS, THINK_TAGS),
    chat_formats.GLM: (GLM_CALLS, THINK_TAGS),
    "ibm-granite-granite-3.3-2B-Instruct": (GRANITE3_CALLS, THINK_TAGS),
    "phi4-mini-like": (PHI4_CALLS, THINK_TAGS),
    chat_formats.DEEPSEEK_V4: (DSML_V4_CALLS, THINK_TAGS),
    chat_formats.DEEPSEEK_V41: (DSML_V41_CALLS, THINK_TAGS),
    "LFM2.5-8B-A1B": (PYTHON_CALLS, THINK_TAGS),
}


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"{ANALYSIS}Hm.{END}{FINAL} Yes.\n", [["Hm."], " Yes.\n"]),
        (f"{ANALYSIS}A.{END}{ANALYSIS}B.{END}<|channel|>commentary<|message|>C.{END}{FINAL}D.",
         [["A.\n\nB."], "C.\n\nD."]),
        (f"{ANALYSIS}Hm.{END}{harmony_call('grep', limit=5)}", [["Hm."], FOUND]),
        (' to=functions.grep<|channel|>commentary json<|message|>{"limit": 5}', [FOUND]),
        ('<|channel|>analysis to=functions.grep<|constrain|>json<|message|>\n{"limit": 5}', [FOUND]),
        ('<|channel|>commentary to=functions.grep<|channel|>commentary<|message|>{"limit": 5}', [FOUND]),
        ("<|channel|>commentary to=browser.open<|message|>{}", [("browser.open", {})]),  # the client will refuse it
        ("<|channel|>analysis to=python code<|message|>print(1)", [["print(1)"]]),
        ('<|channel|>final <|constrain|>json<|message|>{"a": 1}', ['{"a": 1}']),
        (f"<|channel|>commentary to=assistant{ANALYSIS}Hm.", [["Hm."]]),
        # Markup that is missing
        (f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes.", [["Hm."], "Yes."]),
        (f"{ANALYSIS}Hm.{FINAL}Yes.", [["Hm."], "Yes."]),
        ("today is fine", None),
        ("<|channel|>final Yes, it is.", ["Yes, it is."]),
        # Truncated calls
        (harmony_call("grep", text="TODO")[:-4], [("grep", '{"text": "TO', "truncated")]),
        (f"{harmony_call('grep', text='TODO')[:-4]}{END}{FINAL}Yes.", [("grep", '{"text": "TO', "truncated")]),
    ],
)  # fmt: skip
def test_harmony_replies(text, parts):
    assert parse_every_way(text, HARMONY_CALLS, reasoning_format=HARMONY) == (parts or [text])


def test_a_header_that_the_token_limit_cuts_off_is_no_text_and_no_call():
    header = f"<|end|>{NEXT}{harmony_call('grep').removesuffix('{}')}"
    for length in range(len(f"<|end|>{NEXT}"), len(header) + 1):
        text = f"{ANALYSIS}Hm.{header[:length]}"
        assert parse([text], HARMONY_CALLS, reasoning_format=HARMONY, at_token_limit=True) == [["Hm."]]


INVOKE_DATE = '</atem:invoke>\n<atem:invoke name="date">\n</atem:invoke>'


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f" to=self<|message|>Hm.<|eom|>{NEXT} to=user<|message|>Yes.", [["Hm."], "Yes."]),
        ("<|message|>Yes.", ["Yes."]),
        (f"{glimmer_call('grep', limit=5)}<|eom|>{NEXT}{glimmer_call('date')}", [FOUND, DATE]),
        (glimmer_call("grep", limit=5).replace("</atem:invoke>", INVOKE_DATE), [FOUND, DATE]),
        (glimmer_call("grep", text="\n5</atem:parameter> \n"), [("grep", {"text": "\n5</atem:parameter> \n"})]),
        (" to=user" + (example := glimmer_call("date")).removeprefix(" to=date"),
         [example.partition("<|message|>")[2]]),
        (" to=grep<|message|>No XML.", ["No XML."]),
        (glimmer_call("grep", text="TODO").partition("DO")[0], [("grep", '{"text": "TO', "truncated")]),
    ],
)  # fmt: skip
def test_glimmer_replies(text, parts):
    assert parse_every_way(text, GLIMMER_CALLS, reasoning_format=GLIMMER) == parts


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"[THINK]Hm.[/THINK]Look.{mistral_call('grep', limit=5)}{mistral_call('date')}",
         [["Hm."], "Look.", FOUND, DATE]),
        (f"[THINK]Hm.{mistral_call('grep', limit=5)}", [["Hm."], FOUND]),
        ('[TOOL_CALLS]grep[CALL_ID]a1b2c3d4e[ARGS]{"limit": 5}', [FOUND]),
        ('[TOOL_CALLS] grep{"limit": 5}', [FOUND]),
        ("See [1] and [TOOL].", None),
        ('[TOOL_CALLS]grep[ARGS]{"text": "TO', [("grep", '{"text": "TO', "truncated")]),
    ],
)  # fmt: skip
def test_mistral_replies(text, parts):
    assert parse_every_way(text, MISTRAL_CALLS, reasoning_format=MISTRAL_THINK) == (parts or [text])


ITEMS = '[{"name": "grep", "arguments": {"limit": 5}}, {"name": "date", "arguments": {}}]'


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"Look.<|tool_call|> {ITEMS}\n<|/tool_call|>", ["Look.", FOUND, DATE]),
        ('<|tool_call|>[{"arguments": {"limit": 5}, "name": "grep"},]', [FOUND]),
        (ITEMS, [FOUND, DATE]),
        (f"{ITEMS} is how.", None),
        (ITEMS.replace("date", "Ada"), None),
        ("<|tool_call|>[]", None),
        (f"<|tool_call|>{ITEMS[:-3]}", [FOUND, ("date", "{", "truncated")]),
    ],
)
def test_lists_of_json_calls(text, parts):
    assert parse_every_way(text, PHI4_CALLS) == (parts or [text])


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("", {}),
        (" a = 1 , b=-2.5e3,", {"a": 1, "b": -2500.0}),
        ("a=True, b=None, c=false, d=null", {"a": True, "b": None, "c": False, "d": None}),
        ("a=[1, (2, 'x'), {'k': None, \"l\": [],},], b={1: 2}",
         {"a": [1, [2, "x"], {"k": None, "l": []}], "b": {"1": 2}}),
        (r"a='\n\t\\\'\x41\u00e9\U0001f999\ud83e\udd99', b='\d\x4'", {"a": "\n\t\\'Aé🦙🦙", "b": r"\d\x4"}),
        ("a='it's \"so\"\n', b='),]'", {"a": "it's \"so\"\n", "b": "),]"}),
        ("unit=celsius", {"unit": "celsius"}),
    ],
)  # fmt: skip
def test_python_calls(written, arguments):
    text = f"<|tool_call_start|>[files.grep({written}), date()]<|tool_call_end|>Wait."
    assert parse_every_way(text, PYTHON_CALLS) == [("files.grep", arguments), DATE, "Wait."]


@pytest.mark.parametrize(
    ("written", "kept"), [("text='TO", '{"text": "TO'), ("'TODO')]", "{"), ("limit=5", '{"limit": ')]
)
def test_a_python_call_that_is_cut_off_or_has_a_positional_argument_stays_truncated(written, kept):
    assert parse_every_way(f"<|tool_call_start|>[grep({written}", PYTHON_CALLS) == [("grep", kept, "truncated")]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
CUTS = st.lists(st.integers(0, 400), max_size=12)


@given(JSON_VALUES, CUTS)
def test_any_value_that_python_prints_comes_back_exactly(value, offsets):
    text = f"<|tool_call_start|>[f(a={value!r})]<|tool_call_end|>"
    assert parse(chunked(text, offsets), PYTHON_CALLS) == [("f", {"a": value})]


ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": st.text(),
        "limit": st.integers(),
        "exact": st.booleans(),
        "more": st.lists(JSON_VALUES, max_size=2),
    },
)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=25)
@given(st.lists(ARGUMENTS, min_size=1, max_size=3), CUTS)
def test_any_arguments_come_back_exactly(name, arguments, offsets):
    model, (call_format, reasoning_format) = CHAT_FORMATS[name], FORMATS[name]
    calls = [("grep", each) for each in arguments[: None if model.parallel else 1]]
    text = f"Hm.{reasoning_format.closing}{model.preamble.format('Look.')}{model.calls(*calls)}"
    parts = parse(chunked(text, offsets), call_format, in_reasoning=True, reasoning_format=reasoning_format)
    assert parts == [["Hm."], "Look.", *calls]


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=60)
@given(st.data(), CUTS, st.booleans(), st.booleans())
def test_any_chunking_of_anything_parses_the_same(name, data, offsets, in_reasoning, one_call):
    model, (call_format, reasoning_format) = CHAT_FORMATS[name], FORMATS[name]
    call = model.calls(("grep", {"text": "a", "limit": 5}), DATE)
    fragments = [*call_format.control_tags, reasoning_format.opening, reasoning_format.closer, reasoning_format.gap]
    fragments += [call, model.answer.format("a"), " to=", "grep", "```", *"\n '\"\\,=()[]{}"]
    slices = st.tuples(st.integers(0, len(call)), st.integers(0, len(call))).map(lambda ends: call[ends[0] : ends[1]])
    starts = st.integers(0, len(call)).map(lambda end: call[:end])
    text = "".join(data.draw(st.lists(st.sampled_from(fragments) | slices | starts, max_size=10)))
    options = {"in_reasoning": in_reasoning, "one_call": one_call, "reasoning_format": reasoning_format}
    whole = parse([text], call_format, **options)
    assert parse(chunked(text, offsets), call_format, **options) == parse(text, call_format, **options) == whole


@pytest.mark.parametrize("name", FORMATS)
def test_a_long_string_is_streamed_as_it_grows(name):
    call_format, reasoning_format = FORMATS[name]
    transcript, text = Transcript(), CHAT_FORMATS[name].calls(("grep", {"text": "a" * 99}))
    syntax = OutputSyntax(call_format=call_format, schemas=TOOLS, reasoning_format=reasoning_format)
    OutputParser(syntax, transcript).feed(text[: text.rindex("aaa")])
    assert "".join(event.text for event in transcript.take_events()[1:]) == '{"text": "' + "a" * 96
