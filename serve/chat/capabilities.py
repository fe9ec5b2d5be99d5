"""Finds a chat template's capabilities by rendering small probe conversations and inspecting the text."""

from dataclasses import dataclass, field, replace
from typing import Any

from luce.errors import LuceError
from luce.models.text.chat import ChatTemplate
from luce.serve.chat.conversation import Call, Message, Tool
from luce.serve.chat.effort import EFFORT_VARIABLE, EFFORTS
from luce.serve.chat.history import message_object, tool_object
from luce.serve.chat.json_text import json_object
from luce.serve.chat.turns import TurnRules
from luce.serve.output.transcript import Transcript
from luce.serve.parsing.calls import CallFormat
from luce.serve.parsing.gemma_calls import GEMMA_CALLS
from luce.serve.parsing.json_calls import JSON_CALLS, LLAMA_CALLS
from luce.serve.parsing.parser import OutputParser, OutputSyntax
from luce.serve.parsing.reasoning import THINK_TAGS, THOUGHT_CHANNEL, ReasoningFormat
from luce.serve.parsing.xml_calls import LAGUNA_CALLS, XML_CALLS

# In a system message, this flag overrides `enable_thinking` for SmolLM3's template.
THINK_FLAG = "/think"

_CALL_FORMATS = (XML_CALLS, JSON_CALLS, LAGUNA_CALLS, GEMMA_CALLS, LLAMA_CALLS)
_REASONING_FORMATS = (THINK_TAGS, THOUGHT_CHANNEL)
# The first release of SmolLM3's template takes only `xml_tools`.
_TOOLS_VARIABLES = ("tools", "xml_tools")

_MARKER = "luce-marker"
_QUESTION = Message("user", "luce-question")
_TOOL = Tool("luce_probe", "A tool.", {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}})
_CALL = Call("call_1", _TOOL.name, {"a": _MARKER})
_RESULT = Message("tool", "luce-result", call_id=_CALL.id, name=_CALL.name)
_ANSWER = Message("assistant", "luce-answer")


@dataclass(frozen=True)
class TemplateCapabilities:
    # This is None if the template has no tool calls in a format that luce can parse.
    call_format: CallFormat | None
    supports_reasoning: bool
    # Whether the reasoning of earlier turns is still rendered after the user's next message.
    keeps_reasoning: bool
    # Whether a system message that is not the first message is rendered at its position.
    system_in_place: bool
    reasoning_format: ReasoningFormat = THINK_TAGS
    # The template variable that takes the list of tools.
    tools_variable: str = "tools"
    # Whether the template ignores `tool_calls`, so that past calls must be written into a message's content.
    calls_in_content: bool = False
    # Whether one assistant message may hold several tool calls.
    parallel_calls: bool = True
    # Whether THINK_FLAG in the system message turns reasoning on.
    obeys_think_flag: bool = False
    # The values that the template takes as the reasoning effort, in ascending order.
    efforts: tuple[str, ...] = ()
    # Whether a tool's schema is shown with what lies behind `$ref` and `anyOf`.
    shows_whole_schemas: bool = True
    # Whether the text beside a call is rendered after the call's result, where it ends the model's turn.
    text_after_results: bool = False
    turns: TurnRules = field(default_factory=TurnRules)


def probe_capabilities(template: ChatTemplate) -> TemplateCapabilities:
    source = template.source or ""
    reasoning_format = next((each for each in _REASONING_FORMATS if each.closer in source), None)
    follow_up = Message("assistant", "Yes.", reasoning=_MARKER), Message("user", "Why?")
    reminder = Message("system", _MARKER)

    tools = [tool_object(_TOOL)]
    candidates: dict[str, dict[str, Any]] = {name: {name: tools} for name in _TOOLS_VARIABLES}
    prompts = {name: _render(template, _QUESTION, **variables) for name, variables in candidates.items()}
    tools_variable = next((name for name, prompt in prompts.items() if _TOOL.name in prompt), "tools")
    with_tools = candidates[tools_variable]
    one_call = _assistant_text(template, Message("assistant", calls=[_CALL]), **with_tools)
    two_calls = _assistant_text(template, Message("assistant", calls=[_CALL, _CALL]), **with_tools)
    calls_in_content = _MARKER not in one_call and _asks_for_hermes_calls(prompts[tools_variable])
    rendered_format = next((each for each in _CALL_FORMATS if _parses_back(each, one_call)), None)
    call_format = JSON_CALLS if calls_in_content else rendered_format
    beside_call = _after_question(template, replace(_ANSWER, calls=[_CALL]), _RESULT, **with_tools)

    return TemplateCapabilities(
        call_format=call_format,
        supports_reasoning=reasoning_format is not None,
        keeps_reasoning=_MARKER in _after_question(template, *follow_up, preserve_thinking=True),
        system_in_place=all(
            _MARKER in _after_question(template, *turns) for turns in ([reminder], [_ANSWER, reminder])
        ),
        reasoning_format=reasoning_format or THINK_TAGS,
        tools_variable=tools_variable,
        calls_in_content=calls_in_content,
        parallel_calls=rendered_format is None or two_calls.count(_MARKER) > 1,
        obeys_think_flag=reasoning_format is not None and _obeys_think_flag(template, reasoning_format),
        efforts=_accepted_efforts(template) if EFFORT_VARIABLE in source else (),
        shows_whole_schemas=call_format is None or _shows_whole_schemas(template, tools_variable),
        text_after_results=call_format is not None and _ANSWER.text in beside_call.partition(_RESULT.text)[2],
        turns=_turn_rules(template, with_tools if call_format else None),
    )


def _render(template: ChatTemplate, *messages: Message, add_generation_prompt: bool = False, **variables: Any) -> str:
    """Returns an empty string if the template rejects the conversation."""
    objects = [message_object(message, None) for message in messages]
    try:
        return template.render(objects, add_generation_prompt=add_generation_prompt, **variables)
    except LuceError:
        return ""


def _after_question(template: ChatTemplate, *messages: Message, **variables: Any) -> str:
    return _render(template, _QUESTION, *messages, **variables).partition(_QUESTION.text)[2]


def _assistant_text(template: ChatTemplate, message: Message, **variables: Any) -> str:
    """Renders an assistant's message without the role header and the end-of-turn token around it."""
    header, _, footer = _after_question(template, Message("assistant", _MARKER), **variables).partition(_MARKER)
    return _after_question(template, message, **variables).removeprefix(header).removesuffix(footer)


def _parses_back(call_format: CallFormat, text: str) -> bool:
    transcript = Transcript()
    parser = OutputParser(OutputSyntax(call_format=call_format, schemas={_TOOL.name: _TOOL.parameters}), transcript)
    parser.feed(text)
    parser.end()
    return any((part.name, json_object(part.text)) == (_CALL.name, _CALL.arguments) for part in transcript.parts)


def _asks_for_hermes_calls(prompt: str) -> bool:
    """A template that renders no call reveals its format only in the instructions that it gives the model."""
    return all(text in prompt for text in (_TOOL.name, JSON_CALLS.opener, '"arguments"'))


def _obeys_think_flag(template: ChatTemplate, reasoning_format: ReasoningFormat) -> bool:
    def turns_reasoning_off(system: str) -> bool:
        messages = Message("system", system), _QUESTION
        prompt = _render(template, *messages, add_generation_prompt=True, enable_thinking=False)
        return reasoning_format.is_closed_by(prompt)

    return turns_reasoning_off(_MARKER) and not turns_reasoning_off(THINK_FLAG)


def _accepted_efforts(template: ChatTemplate) -> tuple[str, ...]:
    def prompt(effort: str) -> str:
        variables: dict[str, Any] = {EFFORT_VARIABLE: effort}
        return _render(template, _QUESTION, add_generation_prompt=True, enable_thinking=True, **variables)

    # A template may take an unknown effort for its default. The middle efforts then serve for the outer ones.
    unknown, middle = prompt(_MARKER), ("low", "medium", "high")
    return tuple(effort for effort in EFFORTS if (text := prompt(effort)) and (text != unknown or effort in middle))


def _shows_whole_schemas(template: ChatTemplate, tools_variable: str) -> bool:
    choice = {"type": "string", "enum": [_MARKER]}
    properties = {"a": {"anyOf": [{"$ref": "#/$defs/choice"}, {"type": "null"}]}}
    tool = replace(_TOOL, parameters={"type": "object", "properties": properties, "$defs": {"choice": choice}})
    variables: dict[str, Any] = {tools_variable: [tool_object(tool)]}
    return _MARKER in _render(template, _QUESTION, **variables)


def _turn_rules(template: ChatTemplate, with_tools: dict[str, Any] | None) -> TurnRules:
    """`with_tools` holds the variables that offer a tool. It is None if the template has no calls."""

    def shows(*messages: Message, **variables: Any) -> bool:
        text = _render(template, *messages, add_generation_prompt=True, **variables)
        return all(message.text in text for message in messages)

    follow_up, second_answer = Message("user", "luce-follow-up"), Message("assistant", _MARKER)
    # A second assistant message must get a role header of its own, as the first does.
    header = _after_question(template, _ANSWER, follow_up).partition(_ANSWER.text)[0].strip().rpartition("\n")[2]
    after_answer = _after_question(template, _ANSWER, second_answer, follow_up).partition(_ANSWER.text)[2]
    has_header = _MARKER in after_answer and header in after_answer.partition(_MARKER)[0]
    repeats = {"user": shows(_QUESTION, follow_up), "assistant": has_header}
    # With tools, Llama 3's template takes the first message for the user's, whatever its role.
    keeps_role = not with_tools or header in _render(template, _ANSWER, follow_up, **with_tools)
    return TurnRules(
        system_message=shows(Message("system", _MARKER), _QUESTION),
        tool_calls=with_tools is not None,
        result_without_call=shows(_QUESTION, _ANSWER, _RESULT, **(with_tools or {})),
        assistant_first=shows(_ANSWER, _QUESTION) and keeps_role,
        assistant_last=shows(Message("system", _MARKER), _QUESTION, _ANSWER),
        repeats=frozenset(role for role, is_shown in repeats.items() if is_shown),
    )
