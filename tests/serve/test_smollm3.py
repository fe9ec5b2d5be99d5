"""SmolLM3's template lists tools but ignores `tool_calls`, and a system message's flag can switch its reasoning."""

from dataclasses import replace

import pytest

from luce.serve.model import Model
from luce.serve.openai.chat_request import ChatBody
from support.chat_formats import json_call
from support.dialects import CHAT, HELLO, TOOLS, Said
from support.scripted import scripted_config
from support.smollm3 import smollm3_header, smollm3_tokenizer_files

CALL, FOUND = json_call("grep", text="é"), ("grep", {"text": "é"})
CALLING = {
    "role": "assistant",
    "content": "Look.",
    "tool_calls": [{"id": "c", "function": {"name": "grep", "arguments": '{"text": "é"}'}}],
}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "found"}
HEADER, NO_REASONING = "<|im_start|>assistant\n", "<think>\n\n</think>\n"


def system(text):
    return {"role": "system", "content": text}


@pytest.fixture
def smollm3(api):
    api.use("smollm3-like")
    return api


@pytest.mark.parametrize("template", ["smollm3-like", "smollm3-like-xml-tools"])
def test_reasoning_and_calls_are_parsed(api, dialect, stream, template):
    api.use(template)
    api.engine.says(f"<think>\nHm.\n</think>\nLook.\n{CALL}\n{CALL}")
    assert dialect.ask(api, tools=TOOLS, stream=stream) == Said("Look.", "Hm.", [FOUND, FOUND], "tool_calls")
    assert "'name': 'grep'" in api.engine.prompts[0] and api.engine.prompts[0].endswith(HEADER)


def test_calls_in_the_history_are_written_into_the_content(smollm3):
    CHAT.ask(smollm3, tools=TOOLS, messages=[*HELLO, CALLING, RESULT])
    assert f"{HEADER}Look.\n{CALL}<|im_end|>\n<|im_start|>user\nfound<|im_end|>" in smollm3.engine.prompts[0]


def test_a_tool_loop_replays_the_reasoning_that_the_template_would_drop(smollm3):
    smollm3.engine.says(reply := f"<think>\nHm.\n</think>\nLook.\n\n{CALL}", "Done.")
    CHAT.ask(smollm3, tools=TOOLS)
    CHAT.ask(smollm3, tools=TOOLS, messages=[*HELLO, CALLING, RESULT])
    first, second = smollm3.engine.prompts
    assert second == f"{first}{reply}<|im_end|>\n<|im_start|>user\nfound<|im_end|>\n{HEADER}"


@pytest.mark.parametrize(("effort", "start"), [("none", NO_REASONING), ("low", "<think>\nHm.\n</think>\n\n")])
def test_a_forced_call_follows_the_reasoning_if_there_is_any(smollm3, effort, start):
    opening = '<tool_call>\n{"name": "grep", "arguments":'
    smollm3.engine.says(*["Hm.\n</think>"] * (effort == "low"), CALL.removeprefix(opening))
    assert CHAT.ask(smollm3, tools=TOOLS, choice="grep", reasoning_effort=effort).calls == [FOUND]
    assert smollm3.engine.prompts[-1].endswith(HEADER + start + opening) and smollm3.engine.requests[-1].grammar


def test_the_think_flag_turns_reasoning_on(smollm3):
    smollm3.engine.says("<think>\nHm, so.\n</think>\nFour.")
    assert CHAT.ask(smollm3, messages=[system("/think"), *HELLO]) == Said("Four.", "Hm, so.")


def test_the_think_flag_means_nothing_to_other_templates(api):
    CHAT.ask(api, messages=[system("/think"), *HELLO])
    assert api.engine.prompts[0].endswith("</think>\n\n")


def test_under_the_no_think_flag_a_grammar_starts_at_once(smollm3):
    smollm3.engine.says("{}")
    fields = {"messages": [system("/no_think"), *HELLO], "reasoning_effort": "high", "json_schema": {"type": "object"}}
    assert CHAT.ask(smollm3, **fields) == Said("{}")
    assert smollm3.engine.prompts[0].endswith(HEADER + NO_REASONING) and smollm3.engine.requests[0].grammar


@pytest.fixture(scope="module")
def published():
    from transformers import AutoTokenizer

    return Model(smollm3_header(), scripted_config()), AutoTokenizer.from_pretrained(smollm3_tokenizer_files())


@pytest.mark.slow
def test_the_published_template_has_the_capabilities_of_the_small_one(published, smollm3):
    small = smollm3.service.model.capabilities
    assert replace(published[0].capabilities, around_question=small.around_question) == small


@pytest.mark.slow
@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("with_tools", [True, False])
@pytest.mark.parametrize(
    "messages",
    [
        HELLO,
        [system("Be brief. /no_think"), *HELLO],
        [system("Be brief. /system_override"), *HELLO],
        [*HELLO, {"role": "assistant", "content": "\nHi, Việt."}, *HELLO],
        [*HELLO, CALLING, RESULT],
    ],
)
def test_the_published_template_gives_the_tokens_of_transformers(published, messages, with_tools, thinks):
    model, theirs = published
    functions = [{"name": name, "description": "A tool.", "parameters": schema} for name, schema in TOOLS.items()]
    tools = [{"type": "function", "function": function} for function in functions] if with_tools else None
    body = ChatBody(messages=messages, tools=tools, chat_template_kwargs={"enable_thinking": thinks})
    inlined = [each | {"content": f"Look.\n{CALL}"} if each is CALLING else each for each in messages]
    expected = theirs.apply_chat_template(inlined, tools=tools, enable_thinking=thinks, add_generation_prompt=True)
    assert body.prompt(model).tokens == expected["input_ids"]
