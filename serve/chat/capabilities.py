"""Finds a chat template's capabilities by rendering small probe conversations and inspecting the text."""

import os
import re
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, get_args

from luce.errors import LuceError
from luce.models.text.chat import ChatTemplate
from luce.serve.chat.conversation import Call, Message, Tool
from luce.serve.chat.effort import EFFORT_VARIABLE, EFFORTS
from luce.serve.chat.json_text import json_object
from luce.serve.chat.message_objects import MessageStyle, ReasoningKey, message_objects, tool_object
from luce.serve.chat.turns import TurnRules
from luce.serve.output.transcript import Transcript
from luce.serve.parsing.calls import CallFormat
from luce.serve.parsing.formats import CALL_FORMATS, REASONING_FORMATS
from luce.serve.parsing.parser import OutputParser, OutputSyntax
from luce.serve.parsing.reasoning import THINK_TAGS, ReasoningFormat

# In a system message, this flag overrides `enable_thinking` for SmolLM3's template.
THINK_FLAG = "/think"
# GLM's template has this variable in place of `preserve_thinking`, with the opposite meaning.
CLEAR_THINKING = "clear_thinking"
# DeepSeek V4 is shown the answer's schema, which its templates take in this variable.
RESPONSE_FORMAT = "response_format"

# The first release of SmolLM3's template takes only `xml_tools`.
_TOOLS_VARIABLES = ("tools", "xml_tools")
# The second is Muse Glimmer's.
_EFFORT_VARIABLES = (EFFORT_VARIABLE, "reasoning_strength")

_MARKER = "luce-marker"
_QUESTION, _FOLLOW_UP = Message("user", "luce-question"), Message("user", "luce-follow-up")
_TOOL = Tool("luce_probe", "A tool.", {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}})
_CALL = Call("call00001", _TOOL.name, {"a": _MARKER})  # Mistral's templates take only ids of this form
_RESULT = Message("tool", "luce-result", call_id=_CALL.id, name=_CALL.name)
_ANSWER = Message("assistant", "luce-answer")
_CALLING = Message("assistant", calls=[_CALL])
_THOUGHT = "luce-thought"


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
    # Whether the text beside a call is dropped, or rendered after the call's result as Gemma's template does.
    misplaces_text: bool = False
    turns: TurnRules = field(default_factory=TurnRules)
    message_style: MessageStyle = field(default_factory=MessageStyle)
    # Whether the prompt shows the tools, even if luce cannot parse the calls.
    lists_tools: bool = False
    effort_variable: str = EFFORT_VARIABLE
    # The markup before each of the user's messages, and after it.
    around_question: tuple[str, str] = ("", "")
    # DeepSeek V4 keeps the reasoning of earlier turns only in a conversation that has tools.
    keeps_reasoning_with_tools: bool = False

    @property
    def inline_tags(self) -> ReasoningFormat:
        """The tags for a client that wants the reasoning in the content. No client looks for control tokens there."""
        return THINK_TAGS if self.reasoning_format.control_tags else self.reasoning_format


@dataclass(frozen=True)
class _Prober:
    template: ChatTemplate
    style: MessageStyle = field(default_factory=MessageStyle)
    # The variables of every render.
    variables: dict[str, Any] = field(default_factory=dict)

    def render(self, *messages: Message, add_generation_prompt: bool = False, **variables: Any) -> str:
        """Returns an empty string if the template rejects the conversation."""
        variables = self.variables | variables
        objects = message_objects(messages, None, self.style, variables.get("tools"))
        try:
            return self.template.render(objects, add_generation_prompt=add_generation_prompt, **variables)
        except LuceError:
            return ""

    def after_question(self, *messages: Message, **variables: Any) -> str:
        return self.render(_QUESTION, *messages, **variables).partition(_QUESTION.text)[2]

    def assistant_text(self, message: Message) -> str:
        """Renders an assistant's message without the role header and the end-of-turn token around it."""
        header, _, footer = self.after_question(Message("assistant", _MARKER)).partition(_MARKER)
        return self.after_question(message).removeprefix(header).removesuffix(footer)

    def shows(self, *messages: Message) -> bool:
        text = self.render(*messages, add_generation_prompt=True)
        return all(message.text in text for message in messages)

    def styled(self, **changes: Any) -> "_Prober":
        return replace(self, style=replace(self.style, **changes))


def probe_capabilities(template: ChatTemplate) -> TemplateCapabilities:
    source = template.source or ""
    plain = _showing_text(template)
    reasoning_format = next((each for each in REASONING_FORMATS if each.is_used_in(source)), None)
    if reasoning_format:
        plain, reasoning_format = _with_reasoning(plain, reasoning_format)
    offering = _offering_a_tool(plain)
    with_tools = offering or replace(plain, variables={"tools": [tool_object(_TOOL)]})
    [tools_variable] = with_tools.variables

    one_call = with_tools.assistant_text(_CALLING)
    two_calls = with_tools.assistant_text(replace(_CALLING, calls=[_CALL, _CALL]))
    rendered_format = _rendered_format(one_call, reasoning_format or THINK_TAGS)
    cued_format = _cued_format(offering.render(_QUESTION)) if offering and _MARKER not in one_call else None
    call_format = cued_format or rendered_format
    beside_call = with_tools.after_question(replace(_ANSWER, calls=[_CALL]), _RESULT)
    has_place_for_text = not (call_format is None or call_format.is_bare or (reasoning_format or THINK_TAGS).messages)

    effort_variable = next((name for name in _EFFORT_VARIABLES if name in source), None)
    reminder = Message("system", _MARKER)
    return TemplateCapabilities(
        call_format=call_format,
        supports_reasoning=reasoning_format is not None,
        keeps_reasoning=_keeps_reasoning(plain),
        keeps_reasoning_with_tools=_keeps_reasoning(with_tools, enable_thinking=True),
        system_in_place=all(_MARKER in plain.after_question(*turns) for turns in ([reminder], [_ANSWER, reminder])),
        reasoning_format=reasoning_format or THINK_TAGS,
        tools_variable=tools_variable,
        calls_in_content=cued_format is not None,
        parallel_calls=rendered_format is None or two_calls.count(_MARKER) > 1,
        obeys_think_flag=reasoning_format is not None and _obeys_think_flag(plain, reasoning_format),
        efforts=_accepted_efforts(plain, effort_variable) if effort_variable else (),
        shows_whole_schemas=call_format is None or _shows_whole_schemas(with_tools, tools_variable),
        misplaces_text=has_place_for_text and _ANSWER.text not in beside_call.partition(_RESULT.text)[0],
        turns=_turn_rules(plain, with_tools if call_format else None),
        message_style=replace(
            with_tools.style,
            text_joins_reasoning=not has_place_for_text and _has_reasoning_but_no_text_beside_calls(with_tools),
            rejects_empty_answer=not plain.render(_QUESTION, Message("assistant"), _FOLLOW_UP),
        ),
        lists_tools=offering is not None,
        effort_variable=effort_variable or EFFORT_VARIABLE,
        around_question=_around_question(plain),
    )


def _showing_text(template: ChatTemplate) -> _Prober:
    plain = _Prober(template)
    with_parts = plain.styled(text_as_parts=True)
    return with_parts if not plain.shows(_QUESTION) and with_parts.shows(_QUESTION) else plain


def _with_reasoning(prober: _Prober, reasoning_format: ReasoningFormat) -> tuple[_Prober, ReasoningFormat]:
    """Finds the key from which the template reads a message's reasoning, and the white space around its closer."""
    closed = re.compile(rf"{_THOUGHT}(\s*){re.escape(reasoning_format.closer)}(\s*)")
    answer = replace(_ANSWER, reasoning=_THOUGHT)
    # DeepSeek V4 renders no reasoning unless there are tools.
    for variables, key in product(({}, {"tools": [tool_object(_TOOL)]}), get_args(ReasoningKey)):
        candidate = prober.styled(reasoning_key=key)
        if found := closed.search(candidate.after_question(answer, enable_thinking=True, **variables)):
            spaced = replace(reasoning_format, padding=found[1], gap=found[2])
            return candidate, reasoning_format if reasoning_format.messages else spaced
    return prober, reasoning_format


def _keeps_reasoning(prober: _Prober, **variables: Any) -> bool:
    variables |= {"preserve_thinking": True, CLEAR_THINKING: False}
    return _THOUGHT in prober.after_question(replace(_ANSWER, reasoning=_THOUGHT), _FOLLOW_UP, **variables)


def _offering_a_tool(prober: _Prober) -> _Prober | None:
    """Returns a prober whose prompts list a tool, if the template takes tools in any known way."""
    candidates = [replace(prober, variables={name: [tool_object(_TOOL)]}) for name in _TOOLS_VARIABLES]
    candidates.append(candidates[0].styled(tools_in_system=True))
    return next((each for each in candidates if _TOOL.name in each.render(_QUESTION)), None)


def _rendered_format(text: str, reasoning_format: ReasoningFormat) -> CallFormat | None:
    """Parsers are lenient, so of those that read the call back, one that would also write it so is preferred."""
    readers = [each for each in CALL_FORMATS if _parses_back(each, reasoning_format, text)]
    return min(readers, key=lambda each: each.opening(_TOOL.name) not in text, default=None)


def _parses_back(call_format: CallFormat, reasoning_format: ReasoningFormat, text: str) -> bool:
    if call_format.opener not in text and call_format.around_calls[0]:
        return False  # another format's list of calls would pass for one that lacks its tag
    syntax = OutputSyntax(False, False, call_format, {_TOOL.name: _TOOL.parameters}, reasoning_format)
    parser = OutputParser(syntax, transcript := Transcript())
    parser.feed(text)
    parser.end()
    return any((part.name, json_object(part.text)) == (_CALL.name, _CALL.arguments) for part in transcript.parts)


def _cued_format(prompt: str) -> CallFormat | None:
    """A template that renders no call reveals its format only in the way that it offers the tools."""
    return next((each for each in CALL_FORMATS if each.cues and all(cue in prompt for cue in each.cues)), None)


def _has_reasoning_but_no_text_beside_calls(with_tools: _Prober) -> bool:
    calling = replace(_CALLING, reasoning=_THOUGHT)
    with_text = with_tools.after_question(replace(calling, text=_ANSWER.text), _RESULT)
    return _ANSWER.text not in with_text and _THOUGHT in with_tools.after_question(calling, _RESULT)


def _obeys_think_flag(prober: _Prober, reasoning_format: ReasoningFormat) -> bool:
    def turns_reasoning_off(system: str) -> bool:
        prompt = prober.render(Message("system", system), _QUESTION, add_generation_prompt=True, enable_thinking=False)
        return reasoning_format.is_closed_by(prompt)

    return turns_reasoning_off(_MARKER) and not turns_reasoning_off(THINK_FLAG)


def _accepted_efforts(prober: _Prober, variable: str) -> tuple[str, ...]:
    def prompt(effort: str) -> str:
        variables: dict[str, Any] = {variable: effort}
        return prober.render(_QUESTION, add_generation_prompt=True, enable_thinking=True, **variables)

    # A template may take an unknown effort for its default, or print any word, as gpt-oss's does.
    # The middle efforts then serve for the outer ones.
    unknown, middle = prompt(_MARKER), ("low", "medium", "high")
    if _MARKER in unknown:
        return middle
    return tuple(effort for effort in EFFORTS if (text := prompt(effort)) and (text != unknown or effort in middle))


def _shows_whole_schemas(with_tools: _Prober, tools_variable: str) -> bool:
    choice = {"type": "string", "enum": [_MARKER]}
    properties = {"a": {"anyOf": [{"$ref": "#/$defs/choice"}, {"type": "null"}]}}
    tool = replace(_TOOL, parameters={"type": "object", "properties": properties, "$defs": {"choice": choice}})
    variables: dict[str, Any] = {tools_variable: [tool_object(tool)]}
    return _MARKER in with_tools.render(_QUESTION, **variables)


def _around_question(prober: _Prober) -> tuple[str, str]:
    """The header is what two of the user's messages have in common before them."""
    before_first, _, rest = prober.render(_QUESTION, _ANSWER, _FOLLOW_UP).partition(_QUESTION.text)
    footer, _, rest = rest.partition(_ANSWER.text)
    before_second = rest.partition(_FOLLOW_UP.text)[0]
    return os.path.commonprefix([before_first[::-1], before_second[::-1]])[::-1], footer  # noqa: RUF071 (not paths)


def _turn_rules(plain: _Prober, with_tools: _Prober | None) -> TurnRules:
    """`with_tools` is None if the template has no calls."""
    # A second assistant message must get a role header of its own, as the first does.
    header = plain.after_question(_ANSWER, _FOLLOW_UP).partition(_ANSWER.text)[0].strip().rpartition("\n")[2]
    after_answer = plain.after_question(_ANSWER, Message("assistant", _MARKER), _FOLLOW_UP).partition(_ANSWER.text)[2]
    has_header = _MARKER in after_answer and header in after_answer.partition(_MARKER)[0]
    repeats = {"user": plain.shows(_QUESTION, _FOLLOW_UP), "assistant": has_header}
    # With tools, Llama 3's template takes the first message for the user's, whatever its role.
    keeps_role = not with_tools or header in with_tools.render(_ANSWER, _FOLLOW_UP)
    return TurnRules(
        system_message=plain.shows(Message("system", _MARKER), _QUESTION),
        tool_calls=with_tools is not None,
        result_without_call=(with_tools or plain).shows(_QUESTION, _ANSWER, _RESULT),
        assistant_first=plain.shows(_ANSWER, _QUESTION) and keeps_role,
        assistant_last=plain.shows(Message("system", _MARKER), _QUESTION, _ANSWER),
        repeats=frozenset(role for role, is_shown in repeats.items() if is_shown),
        call_last=not with_tools or _MARKER in with_tools.render(_QUESTION, _CALLING, add_generation_prompt=True),
        question_after_result=not with_tools or with_tools.shows(_QUESTION, _CALLING, _RESULT, _FOLLOW_UP),
    )
