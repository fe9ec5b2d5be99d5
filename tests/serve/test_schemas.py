"""Schemas as generators write them are enforced, in an answer and in every format of tool calls.

zod_schemas.json is the output of zod 4.6's `toJSONSchema`, and of zod-to-json-schema for zod 3.
"""

import json
import re
from datetime import date
from decimal import Decimal
from enum import Enum
from ipaddress import IPv6Address
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field, IPvAnyAddress

from luce.engine.scheduling.requests import Grammar
from luce.serve.chat.conversation import ResponseFormat, Tool
from luce.serve.chat.grammars import grammar_for
from luce.serve.http.errors import ApiError
from luce.serve.output.transcript import Transcript
from luce.serve.parsing.dsml_calls import DSML_V41_CALLS
from luce.serve.parsing.parser import OutputParser, OutputSyntax
from luce.serve.parsing.patterns import lark_regex
from luce.serve.parsing.schemas import enforceable
from luce.serve.parsing.xml_calls import XML_CALLS
from support.chat_formats import CHAT_FORMATS, DEEPSEEK_V41, DSML, xml_call
from support.grammars import CALL_FORMATS, allows, random_text, random_tokens, vocabulary_of

Short = Annotated[str, Field(max_length=3)]


class Mode(Enum):
    add = "add"
    cut = "cut"


class Move(BaseModel, extra="forbid"):
    kind: Literal["move"]
    to: Annotated[int, Field(ge=0, le=9)]


class Stay(BaseModel, extra="forbid"):
    kind: Literal["stay"]


class Edit(BaseModel, extra="forbid"):
    mode: Mode
    maybe: Mode | None
    path: Annotated[Path, Field(json_schema_extra={"maxLength": 3})]
    day: date
    id: UUID4
    address: IPvAnyAddress
    server: IPv6Address
    by_mode: dict[Mode, bool]
    pair: tuple[Short, Mode]
    modes: Annotated[set[Mode], Field(max_length=1)]
    step: Annotated[Move | Stay, Field(discriminator="kind")]
    note: Short | None = None


class Tree(BaseModel, extra="forbid"):
    mode: Mode
    next: "Tree | None" = None


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


# These are the forms that schemars gives to Rust's integers, options, enums and maps.
SCHEMARS = closed(
    size={"type": ["integer", "null"], "format": "uint8", "minimum": 0.0, "maximum": 255.0},
    level={"description": "How much.", "allOf": [{"$ref": "#/definitions/Level"}]},
    action={"oneOf": [{"type": "string", "const": "Quit"}, closed(Set={"$ref": "#/definitions/Level"})]},
    by_number={"type": "object", "patternProperties": {r"^\d$": {"type": "null"}}, "additionalProperties": False},
    address={"type": "string", "format": "ip"},
) | {"definitions": {"Level": {"oneOf": [{"type": "string", "enum": ["Low"]}, {"type": "string", "enum": ["High"]}]}}}
SCHEMAS = json.loads(Path(__file__).with_name("zod_schemas.json").read_text(encoding="utf-8"))
SCHEMAS |= {"pydantic": Edit.model_json_schema(), "pydantic: recursion": Tree.model_json_schema(), "schemars": SCHEMARS}
MODELS = {"pydantic": Edit, "pydantic: recursion": Tree}
SEEDS = range(6)


def check(name, text):
    jsonschema.validate(json.loads(text), SCHEMAS[name])
    if name in MODELS:
        MODELS[name].model_validate_json(text)


def call_grammar(call_format, schema):
    return Grammar(grammar_for(None, call_format, [Tool("run", "", schema, strict=True)], one_call=True))


def answer_grammar(schema):
    return Grammar(grammar_for(ResponseFormat(schema, "response_format"), None, (), one_call=False))


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_sampled_answer_fits_its_schema(name):
    grammar = answer_grammar(SCHEMAS[name])
    for seed in SEEDS:
        check(name, random_text(grammar, seed))


@CALL_FORMATS
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_sampled_call_fits_its_schema(call_format, write, name):
    grammar, syntax = call_grammar(call_format, SCHEMAS[name]), {"run": SCHEMAS[name]}
    for seed in SEEDS:
        parser = OutputParser(OutputSyntax(call_format=call_format, schemas=syntax), transcript := Transcript())
        parser.feed(random_text(grammar, seed))
        parser.end()
        [call] = transcript.parts
        check(name, call.text)


def dsml_grammar(schema):
    tokens = {DSML: vocabulary_of(DEEPSEEK_V41)[0].special_token(DSML)}
    tools = [Tool("run", "", schema, strict=True)]
    return Grammar(grammar_for(None, DSML_V41_CALLS, tools, one_call=True, control_tokens=tokens))


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_sampled_dsml_call_fits_its_schema(name):
    grammar, (tokenizer, _) = dsml_grammar(SCHEMAS[name]), vocabulary_of(DEEPSEEK_V41)
    for seed in SEEDS:
        syntax = OutputSyntax(call_format=DSML_V41_CALLS, schemas={"run": SCHEMAS[name]})
        parser = OutputParser(syntax, transcript := Transcript())
        parser.feed(tokenizer.decode(random_tokens(grammar, seed, DEEPSEEK_V41), control=True))
        parser.end()
        [call] = transcript.parts
        check(name, call.text)


BRANCHES = pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": ["string", "array"], "items": {"type": "integer"}}, ["a", "[a-z]*", [1, 2], []], [[True]]),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 9}]}, ["12 apples", 7], [12]),
        ({"anyOf": [{"enum": ["none"]}, {"type": "null"}]}, ["none", None], ["some"]),
        ({"type": "string", "format": "date-time"}, ["2024-02-29T10:00:00Z"], ["today", "2024-13-01T10:00:00Z"]),
        ({"type": "string", "pattern": r"^(?=.*\d)(?=.*[a-z]).{2,}$"}, ["a1", "1b"], ["ab", "12"]),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 5}, [-2.5, 5], [6]),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, [{"ab": 1}, {}], [{"abc": 1}]),
        ({"type": "string", "format": "path"}, ["/a b"], []),
        (
            {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}},
            [{"a": 1}],
            [{"a": "b"}],
        ),
        (
            {"type": "array", "uniqueItems": True, "minItems": 1, "items": {"enum": ["a", "b", "c"]}},
            [["a"], ["c", "a"], ["b", "c", "a"]],
            [[], ["a", "a"], ["a", "b", "a"], ["d"]],
        ),
        (True, ["a", 1, [True], None], []),
    ],
)


@BRANCHES
def test_each_branch_of_a_dsml_value_can_be_written(schema, good, bad):
    grammar, calls = dsml_grammar(closed(a=schema)), CHAT_FORMATS[DEEPSEEK_V41].calls
    assert [value for value in good + bad if allows(grammar, calls(("run", {"a": value})), DEEPSEEK_V41)] == good


@CALL_FORMATS
@BRANCHES
def test_each_branch_of_a_value_can_be_written(call_format, write, schema, good, bad):
    grammar = call_grammar(call_format, closed(a=schema))
    assert [value for value in good + bad if allows(grammar, write("run", a=value))] == good


@CALL_FORMATS
@pytest.mark.parametrize(
    "odd", [{"not": {"const": 1}}, {"$ref": "#/nowhere"}, {"type": "any"}, {"type": "string", "pattern": "(/"}]
)
def test_a_parameter_that_does_not_compile_frees_only_itself(call_format, write, odd):
    grammar = call_grammar(call_format, closed(a=odd, b={"enum": ["on"]}))
    assert allows(grammar, write("run", a="x", b="on"))
    assert not allows(grammar, write("run", a="x", b="off")) and not allows(grammar, write("run", a="x"))


def test_a_string_cannot_hide_the_end_of_its_parameter():
    grammar = call_grammar(XML_CALLS, closed(a={"type": "string", "minLength": 9}))
    assert allows(grammar, xml_call("run", a="a </parameter> b"))
    assert not allows(grammar, xml_call("run", a="ab\n</parameter>\n<parameter=b>\nc"))


def test_a_decimal_needs_a_digit():
    class Price(BaseModel):
        amount: Decimal

    grammar = answer_grammar(Price.model_json_schema())
    assert allows(grammar, '{"amount": "1.50"}') and allows(grammar, '{"amount": 1.5}')
    older = answer_grammar({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"})
    assert allows(older, '"-.5"') and not allows(older, '"-."')


@pytest.mark.parametrize(
    ("keyword", "value"), [("not", {"const": 1}), ("pattern", "^(?!a)"), ("contains", {"const": 1})]
)
def test_an_answers_keyword_that_cannot_be_enforced_is_refused_by_name(keyword, value):
    with pytest.raises(ApiError, match=f"`{keyword}`"):
        answer_grammar(closed(a={keyword: value}))


@pytest.mark.parametrize(
    ("values", "limits", "is_enforced"), [(5, {}, True), (6, {}, False), (18, {"maxItems": 2}, True), (0, {}, False)]
)
def test_unique_items_are_enforced_for_a_small_enum_and_relaxed_otherwise(values, limits, is_enforced):
    item = {"type": "string"} | ({"enum": list(map(str, range(values)))} if values else {})
    schema = {"type": "array", "uniqueItems": True, "items": {"$ref": "#/$defs/item"}, "$defs": {"item": item}} | limits
    grammar = answer_grammar(schema)
    assert allows(grammar, '["4", "1"]') and allows(grammar, '["4", "4"]') != is_enforced
    assert enforceable(schema).relaxed == (() if is_enforced else ("uniqueItems",))


def test_a_reference_by_anchor_is_enforced():
    grammar = answer_grammar({"$defs": {"on": {"$anchor": "on", "const": 1}}, "$ref": "#on"})
    assert allows(grammar, "1") and not allows(grammar, "2")


@pytest.mark.parametrize("pattern", ["a", "^a|b$", "^(a|b)$", "(^a|b$)", "^(a)|(b)$", r"^a\$", r"^[\d/|]+$", "^$|^b"])
def test_a_pattern_matches_unquoted_text_as_it_does_in_python(pattern):
    grammar = Grammar(f"start: {lark_regex(pattern)}")
    for text in ("", "a", "b", "ab", "ba", "cac", "a$", "1/|", "\u0661"):
        assert allows(grammar, text) == bool(re.search(pattern, text, re.ASCII)), text
