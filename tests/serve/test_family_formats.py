"""Gemma 4's and Laguna's reasoning and calls, through the real server with their published templates."""

import pytest

from support.chat_formats import laguna_call
from support.dialects import CHAT, HELLO, TOOLS, Said
from support.scripted import gemma_call

GEMMA, LAGUNA = "google-gemma-4-31B-it", "poolside-Laguna-XS-2.1"
FOUND = ("grep", {"limit": 5, "text": " a\n"})
# Each family has a function that writes a call, and the text of a reasoning block as it follows the prompt.
WRITERS = {GEMMA: (gemma_call, "<|channel>thought\n{}\n<channel|>"), LAGUNA: (laguna_call, "\n{}\n</think>\n")}


@pytest.fixture(params=WRITERS)
def family(api, request):
    api.use(request.param)
    return WRITERS[request.param]


def test_reasoning_text_and_calls_are_told_apart(api, family, dialect, stream):
    call, reasoning_text = family
    api.engine.says(reasoning_text.format("Hm.") + "Look." + 2 * call("grep", **FOUND[1]))
    said = dialect.ask(api, tools=TOOLS, stream=stream)
    assert said == Said("Look.", "Hm.", [FOUND, FOUND], "tool_calls")


def test_the_next_prompt_has_the_replys_own_tokens_and_the_result(api, family):
    call, reasoning_text = family
    api.engine.says(reply := reasoning_text.format("  Hm. ") + call("grep", **FOUND[1]), "Done.")
    message = api.post(CHAT.route, CHAT.body(tools=TOOLS)).json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "three lines"}
    api.post(CHAT.route, CHAT.body(tools=TOOLS, messages=[*HELLO, message, result]))
    first, second = api.engine.prompts
    assert second.startswith(first + reply) and "three lines" in second


def test_a_forced_call_follows_the_reasoning(api, family):
    call, _ = family
    capabilities, written = api.service.model.capabilities, call("grep", **FOUND[1])
    api.engine.says(
        f"Hm.{capabilities.reasoning_format.closer}Prose.",
        written.removeprefix(capabilities.call_format.opening("grep")),
    )
    assert CHAT.ask(api, tools=TOOLS, choice="grep") == Said("", "Hm.", [FOUND], "tool_calls")
    assert api.engine.prompts[1].endswith(capabilities.call_format.opening("grep")) and api.engine.requests[1].grammar


def test_reasoning_is_closed_at_its_budget_with_the_familys_own_tags(api, family):
    api.engine.says(family[1].format("so " * 200), "Yes.")
    said = CHAT.ask(api, reasoning_effort="low", token_limit=60)
    assert said.text == "Yes." and said.reasoning.startswith("so so")
    assert api.engine.prompts[1].endswith(api.service.model.capabilities.reasoning_format.closing)
