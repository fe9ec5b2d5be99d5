"""Llama 3.1 to 3.3 through the real server, with their published templates. Their tool calls are bare JSON."""

import json
from dataclasses import replace

import pytest

from luce.engine.scheduling.constraints import Grammars
from support.chat_formats import llama_call
from support.dialects import CHAT, GREP, HELLO, TOOLS, Said
from support.scripted import PYTHON_TAG, tokenizer_metadata_for
from support.tiny import tiny_header

TEMPLATES = [f"meta-llama-Llama-{name}-Instruct" for name in ("3.1-8B", "3.2-3B", "3.3-70B")]
CALL, FOUND = llama_call("grep", text="a", limit=5), ("grep", {"text": "a", "limit": 5})
ASSISTANT, RESULT = (f"<|start_header_id|>{role}<|end_header_id|>\n\n" for role in ("assistant", "ipython"))
STRICT_GREP = {"type": "function", "function": {"name": "grep", "parameters": GREP, "strict": True}}


@pytest.fixture
def llama(api):
    api.use(TEMPLATES[0])
    return api


def allows(server, text):
    """Returns whether the last request's grammar allows the text as a whole reply."""
    header = replace(tiny_header("llama"), metadata=tokenizer_metadata_for(TEMPLATES[0]))
    constraint = Grammars(header, 608).constraint(server.engine.requests[-1].grammar)
    constraint.advance(server.tokenizer.encode(f"{text}<|eom_id|>"))
    return not constraint.error


@pytest.mark.parametrize("template", TEMPLATES)
def test_plain_chat_has_one_bos_and_does_not_ask_for_a_call(api, template):
    api.use(template)
    assert CHAT.ask(api, chat_template_kwargs={"tools": []}) == Said("Hello.")
    [prompt] = api.engine.prompts
    assert prompt.startswith("<|begin_of_text|><|start_header_id|>system")
    assert "JSON" not in prompt and "ipython" not in prompt
    assert set(api.tokenizer.encode("<|eot_id|><|eom_id|>")) <= api.engine.requests[0].stop_tokens


@pytest.mark.parametrize("tag", ["", PYTHON_TAG])
def test_a_call_is_parsed_with_or_without_the_python_tag(llama, dialect, stream, tag):
    llama.engine.says(tag + CALL)
    assert dialect.ask(llama, tools=TOOLS, stream=stream) == Said(calls=[FOUND], finish_reason="tool_calls")


def test_a_reply_ends_at_its_first_call_because_the_template_takes_only_one(llama):
    llama.engine.says(f"{CALL}; {llama_call('date')}")
    assert CHAT.ask(llama, tools=TOOLS) == Said(calls=[FOUND], finish_reason="tool_calls")


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_next_prompt_replays_the_sampled_tokens(api, template):
    api.use(template)
    api.engine.says(reply := PYTHON_TAG + CALL.replace(": ", ":"), "Done.")
    message = api.post(CHAT.route, CHAT.body(tools=TOOLS)).json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "found"}
    CHAT.ask(api, tools=TOOLS, messages=[*HELLO, message, result])
    first, second = api.engine.prompts
    assert second == f'{first}{reply}<|eot_id|>{RESULT}"found"<|eot_id|>{ASSISTANT}'


@pytest.mark.parametrize("answered", [2, 1, 0])
def test_parallel_calls_in_the_history_alternate_with_their_results(llama, answered):
    calls = [{"id": text, "function": {"name": "grep", "arguments": json.dumps({"text": text})}} for text in "ab"]
    results = [{"role": "tool", "tool_call_id": text, "content": text.upper()} for text in "ab"[:answered]]
    CHAT.ask(llama, tools=TOOLS, messages=[*HELLO, {"role": "assistant", "tool_calls": calls}, *results[::-1]])
    expected = ""
    for index, text in enumerate("ab"):
        expected += f"{ASSISTANT}{llama_call('grep', text=text)}<|eot_id|>"
        expected += f'{RESULT}"{text.upper()}"<|eot_id|>' if index < answered else ""
    assert llama.engine.prompts[0].endswith(expected + ASSISTANT)


@pytest.mark.parametrize(
    ("choice", "opening"), [("grep", '{"name": "grep", "parameters":'), ("required", '{"name": "')]
)
def test_a_forced_call_is_started_in_the_prompt(llama, dialect, choice, opening):
    llama.engine.says(rest := CALL.removeprefix(opening))
    assert dialect.ask(llama, tools=TOOLS, choice=choice) == Said(calls=[FOUND], finish_reason="tool_calls")
    assert llama.engine.prompts[0].endswith(ASSISTANT + opening)
    assert allows(llama, rest) and not allows(llama, rest.replace("5", '"5"'))


def test_tool_choice_none_leaves_the_tools_out(llama):
    CHAT.ask(llama)
    CHAT.ask(llama, tools=TOOLS, choice="none")
    assert llama.engine.prompts[0] == llama.engine.prompts[1]


def test_a_strict_tool_constrains_a_call_and_leaves_text_free(llama):
    llama.engine.says(PYTHON_TAG + CALL)
    assert CHAT.read(llama.post(CHAT.route, CHAT.body() | {"tools": [STRICT_GREP]}).json()).calls == [FOUND]
    for allowed in (
        CALL,
        PYTHON_TAG + CALL,
        "",
        "Héllo,\n{world}.",
        "{",
        '{"names": []}',
        '{"city": "Rome"}',
        PYTHON_TAG + "print(1)",
    ):
        assert allows(llama, allowed), allowed
    wrong_type = llama_call("grep", limit="5")
    with_type = '{"type": "function", ' + wrong_type[1:]
    for forbidden in (wrong_type, PYTHON_TAG + wrong_type, f"\n{wrong_type}", with_type, llama_call("rm"), CALL + CALL):
        assert not allows(llama, forbidden), forbidden


@pytest.mark.parametrize("answer", ['{"name": "Ada"}', '{"name": "gre", "age": 3}', '{"age": 3}', "{}"])
@pytest.mark.parametrize(
    "schema",
    [{"type": "object"}, {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}],
)
def test_a_response_format_allows_the_answer_or_a_call(llama, schema, answer):
    llama.engine.says(answer)
    assert CHAT.ask(llama, tools=TOOLS, json_schema=schema) == Said(answer)
    assert [allows(llama, text) for text in (answer, CALL, PYTHON_TAG + CALL, "Ada")] == [True, True, True, False]
