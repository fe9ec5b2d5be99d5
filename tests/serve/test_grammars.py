"""Any text that a grammar allows is parsed as a call, and its arguments match the tool's schema."""

import json

import jsonschema
import pytest

from luce.engine.scheduling.requests import Grammar
from luce.serve.chat.conversation import Tool
from luce.serve.chat.grammars import grammar_for
from luce.serve.output.transcript import Transcript
from luce.serve.parsing.parser import OutputParser, OutputSyntax
from support.chat_formats import xml_call
from support.dialects import CHAT, MESSAGES, RESPONSES, TOOLS
from support.grammars import CALL_FORMATS, GRAMMARS, TOKENIZER, allows, random_text

EDIT = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "pattern": "^/[a-c]{1,3}$"},
        "note": {"type": "string", "minLength": 1, "maxLength": 5},
        "mode": {"enum": ["add", 'say "hi"']},
        "line": {"type": "integer", "minimum": 1, "maximum": 99},
        "range": {"$ref": "#/$defs/range"},
    },
    "required": ["path", "line"],
    "additionalProperties": False,
    "$defs": {"range": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}


@CALL_FORMATS
@pytest.mark.parametrize("name", [None, "edit"])
def test_whatever_is_sampled_is_a_valid_call(call_format, write, name):
    tools = [
        Tool("edit", "", EDIT, strict=True),
        Tool("date", "", {"properties": {}, "additionalProperties": False}, True),
    ]
    grammar = Grammar(grammar_for(None, call_format, tools, one_call=False), call_format.opening(name))
    schemas, names = {tool.name: tool.parameters for tool in tools}, set()
    for seed in range(25):
        parser = OutputParser(OutputSyntax(call_format=call_format, schemas=schemas), transcript := Transcript())
        parser.feed(grammar.written + random_text(grammar, seed))
        parser.end()
        assert transcript.parts and name in (None, transcript.parts[0].name)
        for call in transcript.parts:
            jsonschema.validate(json.loads(call.text), schemas[call.name])
            names.add(call.name)
    assert names == {"edit", "date"}


@pytest.mark.parametrize("lark", ['start: "ab"', 'start: "ab"+'])
def test_a_trees_masks_are_those_of_its_paths_and_leave_no_trace(lark):
    a, b, c = b"abc"
    nodes = [(0, -1), (a, 0), (c, 0), (b, 1), (a, 2), *((stop, 3) for stop in TOKENIZER.stop_tokens), (a, 3), (a, 5)]
    constraint, alone = (GRAMMARS.constraint(Grammar(lark)) for _ in range(2))
    masks = constraint.masks(*zip(*nodes, strict=True))
    assert not constraint.error and (constraint.masks() == masks[0]).all()
    for node in (1, 3):
        alone.advance([nodes[node][0]])
        assert (alone.masks() == masks[node]).all()


@CALL_FORMATS
def test_a_call_as_the_template_writes_it_is_allowed(call_format, write):
    tools = [Tool("grep", "", TOOLS["grep"], strict=True), Tool("loose", "", EDIT)]
    grammar = Grammar(grammar_for(None, call_format, tools, one_call=True))
    assert allows(grammar, write("grep", text='  a\n"é"\n', limit=3)) and allows(grammar, write("loose", any=[1]))
    for wrong in (
        write("grep", limit="many"),
        write("rm"),
        write("grep") + call_format.separator + write("grep"),
        "Hello",
    ):
        assert not allows(grammar, wrong)


@CALL_FORMATS
@pytest.mark.parametrize("odd", [{"not": {"const": 1}}, {"$ref": "#/nowhere"}, {"type": "string", "pattern": "(/"}])
def test_a_tool_whose_schema_cannot_be_compiled_can_still_be_forced(call_format, write, odd):
    tool = Tool("odd", "", {"properties": {"a": odd, "b": {"type": "string", "maxLength": 524288}}}, strict=True)
    assert allows(Grammar(grammar_for(None, call_format, [tool], one_call=True)), write("odd", a="x", b="y"))


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "edit", "schema": EDIT}}}),
        (CHAT, {"json_schema": EDIT}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "edit", "schema": EDIT}}}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": EDIT}}}),
    ],
)
def test_a_schema_is_enforced_from_the_end_of_the_reasoning(api, dialect, fields):
    api.engine.says("Hm.\n</think>\n\nProse.", answer := '{"path": "/a", "line": 3}')
    said = dialect.ask(api, reasoning_effort="low", **fields)
    thinking, answering = api.engine.requests
    assert (said.reasoning, said.text) == ("Hm.", answer)
    assert thinking.grammar is None and thinking.pause.tokens == set(TOKENIZER.encode("</think>"))
    assert allows(answering.grammar, answer) and not allows(answering.grammar, '{"path": "/a"}')


def test_a_strict_tool_is_constrained_once_its_call_opens(api):
    call = xml_call("edit", path="/a", line=3)
    api.engine.says("Look.\n\n<tool_call>rubbish", call.removeprefix("<tool_call>"))
    tool = {"type": "function", "function": {"name": "edit", "parameters": EDIT, "strict": True}}
    reply = api.post(CHAT.route, CHAT.body(reasoning_effort="none") | {"tools": [tool]}).json()
    assert CHAT.read(reply).calls == [("edit", {"path": "/a", "line": 3})]
    free, constrained = api.engine.requests
    assert free.grammar is None and not allows(constrained.grammar, xml_call("edit").removeprefix("<tool_call>"))


@pytest.mark.parametrize("dialect", [CHAT, RESPONSES])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_the_allowed_tools_can_be_called_and_all_stay_in_the_prompt(api, dialect, mode):
    call = xml_call("grep", text="a").removeprefix("<tool_call>")
    api.engine.says("Hello.", *["<tool_call>"] * (mode == "auto"), call)
    fields = {"tools": TOOLS | {"edit": EDIT}, "reasoning_effort": "none"}
    dialect.ask(api, **fields)
    dialect.ask(api, **fields, tool_choice=dialect.allowing(mode, "grep", "date"))
    free, *_, constrained = api.engine.requests
    assert constrained.prompt[: len(free.prompt)] == free.prompt
    calls = xml_call("grep", text="a"), xml_call("date"), xml_call("edit", path="/a", line=3)
    assert [allows(constrained.grammar, each.removeprefix(constrained.grammar.written)) for each in calls] == [
        True,
        True,
        False,
    ]
