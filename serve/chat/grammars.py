"""Builds the grammars for constrained decoding, in llguidance's Lark dialect."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache

from luce.errors import LuceError
from luce.progress import notice
from luce.serve.chat.content import log_once
from luce.serve.chat.conversation import ResponseFormat, Tool
from luce.serve.chat.schema_limits import check_schema_size
from luce.serve.http.errors import ApiError
from luce.serve.parsing.calls import CallFormat, grammar_error, json_rule, lark_literal, tag_rules
from luce.serve.parsing.patterns import ANY_TEXT
from luce.serve.parsing.reasoning import THINK_TAGS, ReasoningFormat
from luce.serve.parsing.schemas import enforceable, schema_error
from luce.serve.workers.worker import stage

SCHEMA_STAGE = ("compiling the schema of the response format or of a strict tool", "simplify it", "schema_seconds")

# These rules match any text that does not start as a bare JSON call does.
# llguidance's lexer is greedy and never backtracks, so a leading brace is a lexeme of its own, as it is in a call.
_TEXT_RULES = r"""text: NO_BRACE | "{" AFTER_BRACE
NO_BRACE: /(?s:.*)/ & ~/\s*\{(?s:.*)/
AFTER_BRACE: /(?s:.*)/ & ~/\s*("type"\s*:\s*"function"|"name")(?s:.*)/"""


@stage(*SCHEMA_STAGE)
def grammar_for(
    response_format: ResponseFormat | None,
    call_format: CallFormat | None,
    tools: Sequence[Tool],
    *,
    one_call: bool,
    allows_text: bool = False,
    optional_token: int | None = None,
    reasoning_format: ReasoningFormat = THINK_TAGS,
    control_tokens: Mapping[str, int] | None = None,
) -> str:
    """Returns a grammar that allows an answer in the response format, or calls of the tools.

    Only a strict tool's arguments are constrained to its schema.
    `allows_text` also allows free text that cannot be mistaken for a call.
    `optional_token` is a control token that may precede the reply.
    `control_tokens` has the id of each of the formats' tags that is a control token in the vocabulary.
    """
    tags = tuple(dict.fromkeys((*reasoning_format.control_tags, *(call_format.control_tags if call_format else ()))))
    alternatives, rules = [], tag_rules(tags, control_tokens or {})
    messages, answer_header = reasoning_format.messages, lark_literal(reasoning_format.answer_header, tags)
    if response_format:
        check_schema_size(response_format.schema, response_format.param)
        alternatives.append(f"{answer_header} answer" if messages else "answer")
        rules.append(_answer_rule(response_format))
    if allows_text:
        alternatives.append("text")
        rules.append(f"text: {answer_header} /{ANY_TEXT}/" if messages else _TEXT_RULES)
    if call_format and tools:
        before, separator, after = (
            lark_literal(text, tags)
            for text in (call_format.around_calls[0], call_format.separator, call_format.around_calls[1])
        )
        alternatives.append("calls")
        padding = f"{json.dumps(call_format.padding)}? " if call_format.padding else ""
        rules.append(f"calls: {padding}{before} call {'' if one_call else f'({separator} call)*'} {after}")
        if allows_text and messages:
            header, end = (lark_literal(text, tags) for text in (messages.preamble_header, reasoning_format.closing))
            alternatives.append(f"{header} /{ANY_TEXT}/ {end} (calls | text)")
        rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(tools))))
        for index, tool in enumerate(tools):
            if tool.strict:
                check_schema_size(tool.parameters, "tools")
            schema = json.dumps(tool.parameters) if tool.strict else None
            rules.append(_call_rules(call_format, f"call_{index}", tool.name, schema))
    start = " | ".join(alternatives)
    if optional_token is not None:
        start = f"<[{optional_token}]>? ({start})"
    return "\n".join([f"start: {start}", *rules])


def _answer_rule(response_format: ResponseFormat) -> str:
    param = response_format.param
    if response_format.lark is not None:
        rule = f"answer: %lark {{\n{response_format.lark}\n}}"
        if error := grammar_error(response_format.lark) or grammar_error(f"start: answer\n{rule}"):
            raise ApiError(f"{param}: luce cannot enforce this ({error}); simplify it", param=param)
        return rule
    result = enforceable(response_format.schema)
    if error := f"it cannot compile {_quoted(result.dropped)}" if result.dropped else schema_error(result.schema):
        raise ApiError(f"{param}: luce cannot enforce this schema ({error}); simplify it", param=param)
    for keyword in result.relaxed:
        log_once("The keyword {} of an answer's schema is not enforced in full.", keyword)
    return json_rule("answer", result.schema)


@lru_cache(maxsize=256)
def _call_rules(call_format: CallFormat, rule: str, name: str, schema: str | None) -> str:
    """Declaring a tool never fails: a keyword that llguidance cannot compile is left out, and the log says so."""
    if schema is not None:
        result = enforceable(json.loads(schema))
        try:
            rules = call_format.grammar_rules(rule, name, result.schema)
            error = grammar_error("\n".join([f"start: {rule}", rules, *tag_rules(call_format.control_tags, {})]))
        except (LuceError, RecursionError) as failure:
            error = str(failure)
        if not error:
            if loose := result.dropped + result.relaxed:
                notice(f"The arguments of the tool {name[:80]!r} are not held to {_quoted(loose)} in full.")
            return rules
        notice(f"The arguments of the tool {name[:80]!r} are not constrained to its schema: {error}")
    return call_format.grammar_rules(rule, name, None)


def _quoted(keywords: Sequence[str]) -> str:
    return ", ".join(f"`{keyword}`" for keyword in keywords)
