"""Each family's published template, through the real server: tool loops, grammars, budgets and the prefix cache."""

import json
import re

import jsonschema
import pytest

from support.chat_formats import (
    CHAT_FORMATS,
    DEEPSEEK_JINJA,
    DEEPSEEK_V4,
    DEEPSEEK_V41,
    FIREFUNCTION,
    GLIMMER,
    GLM,
    GPT_OSS,
    MINISTRAL,
    MISTRAL_NEMO,
    MISTRAL_SMALL,
    NEMOTRON2,
)
from support.dialects import CHAT, GREP, HELLO, MESSAGES, RESPONSES, TOOLS, Said
from support.grammars import allows, random_tokens

pytestmark = pytest.mark.slow

FOUND, DATE = ("grep", {"text": ' a\n"é"', "limit": 5, "exact": True}), ("date", {})
EDIT = {
    "type": "object",
    "properties": {"path": {"type": "string", "pattern": "^/[a-c]{1,3}$"}, "force": {"type": "boolean"}},
    "required": ["path"],
    "additionalProperties": False,
}
JSON_ANSWER = {"response_format": {"type": "json_schema", "json_schema": {"name": "edit", "schema": EDIT}}}
# The other templates of these formats differ only in how they render a history.
DISTINCT = list({(each.name, each.call, each.reasoning): name for name, each in CHAT_FORMATS.items()}.values())
DISTINCT.remove(DEEPSEEK_JINJA)
REASONING = [name for name in DISTINCT if CHAT_FORMATS[name].reasoning]


def templates(names):
    return pytest.mark.parametrize("template", names)


@pytest.fixture
def model(api, template):
    api.use(template)
    return CHAT_FORMATS[template]


def calls_of(model):
    return [FOUND, DATE] if model.parallel else [FOUND]


def after_prompt(reply):
    """Returns a script entry for the rest of a reply whose start luce may have written into the prompt."""

    def rest(prompt):
        written = max(length for length in range(len(reply) + 1) if prompt.endswith(reply[:length]))
        return reply[written:]

    return rest


def thinking(model, text):
    """Returns a script entry for reasoning, whether or not the prompt has opened it."""
    opening, _, closing = model.reasoning.partition("{}")
    return lambda prompt: ("" if prompt.rstrip().endswith(opening.strip()) else opening) + text + closing


def continued(dialect, history, reply):
    """Appends a reply and a result for each of its calls, as the dialect's clients do."""
    if dialect is CHAT:
        message = reply["choices"][0]["message"]
        ids = [call["id"] for call in message.get("tool_calls", [])]
        return [*history, message, *({"role": "tool", "tool_call_id": id_, "content": "three lines"} for id_ in ids)]
    if dialect is RESPONSES:
        ids = [item["call_id"] for item in reply["output"] if item["type"] == "function_call"]
        results = ({"type": "function_call_output", "call_id": id_, "output": "three lines"} for id_ in ids)
        return [*history, *reply["output"], *results]
    ids = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": id_, "content": "three lines"} for id_ in ids]
    answer = {"role": "assistant", "content": reply["content"]}
    return [*history, answer, *([{"role": "user", "content": results}] if results else [])]


@pytest.mark.parametrize(
    ("template", "dialect"),
    [
        *((name, CHAT) for name in CHAT_FORMATS),
        *((name, each) for name in DISTINCT for each in (RESPONSES, MESSAGES)),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_tool_loop_completes_and_each_prompt_extends_the_last(api, template, model, dialect):
    assert api.http.get("/props").json()["template"]["tool_calls"] == model.name
    thought, calls = model.reasoning.format("Hm."), calls_of(model)
    replies = [thought + model.preamble.format("Look.") + model.calls(*calls), thought + model.calls(FOUND)]
    replies += [thought + model.answer.format(text) for text in ("Done.", "Welcome.")]
    reasoning = "Hm." * bool(thought)
    expected = [Said("Look.", reasoning, calls, "tool_calls"), Said("", reasoning, [FOUND], "tool_calls")]
    expected += [Said("Done.", reasoning), Said("Welcome.", reasoning)]
    api.engine.says(replies[0], *replies)
    assert dialect.ask(api, tools=TOOLS, stream=True) == expected[0]

    history = HELLO
    for turn, said in enumerate(expected):
        history = [*history, {"role": "user", "content": "Thanks."}] if turn == 3 else history
        reply = api.post(dialect.route, dialect.body(tools=TOOLS, **{dialect.history: history})).json()
        assert dialect.read(reply) == said
        history = continued(dialect, history, reply)
    _, first, second, third, fourth = api.engine.prompts
    assert "grep" in first and second.count("three lines") == len(calls) and "Done." in fourth
    if template not in (MISTRAL_NEMO, MISTRAL_SMALL):  # these move the tools, and repeat the ids of calls
        assert second.startswith(first + replies[0] + model.stop) and third.startswith(second + replies[1] + model.stop)
        request = api.engine.requests[1]
        preamble = api.tokenizer.decode(request.prompt[: request.pinned], control=True)
        assert "grep" in preamble and "Hello" not in preamble and fourth.startswith(preamble)


@templates(CHAT_FORMATS)
def test_a_history_that_the_server_never_saw_is_rendered_as_the_model_writes_it(api, template, model):
    calls = [{"id": "toolu_0", "function": {"name": "grep", "arguments": json.dumps({"limit": 5})}}]
    calling = {"role": "assistant", "content": "Look.", "reasoning_content": "Hm.", "tool_calls": calls}
    history = [*HELLO, calling, {"role": "tool", "tool_call_id": "toolu_0", "content": "three lines"}]
    api.engine.says(model.reasoning.format("So.") + model.answer.format("Done."))
    assert CHAT.ask(api, tools=TOOLS, messages=history).text == "Done."
    [prompt], written = api.engine.prompts, model.calls(("grep", {"limit": 5}))
    if template == GPT_OSS:
        written = (
            'Hm.\n\nLook.<|end|><|start|>assistant to=functions.grep<|channel|>commentary json<|message|>{"limit": 5}'
        )
    if template in (MISTRAL_NEMO, MISTRAL_SMALL):
        [call_id] = set(ids := re.findall(r"\b[0-9a-f]{9}\b", prompt.partition("Hello")[2]))
        assert len(ids) == 2
        written = written.replace("a1b2c3d4E", call_id)
    assert written in prompt and "Look." in prompt.partition(written)[0] + written
    tags = [token for token in api.tokenizer.encode(written) if not api.tokenizer.piece(token)]
    assert set(tags) <= set(api.engine.requests[0].prompt)
    assert ("Hm." in prompt) == (bool(model.reasoning) and template not in (NEMOTRON2, "LFM2.5-Instruct"))


@templates(DISTINCT)
def test_ollamas_api_gets_the_same_reply(api, model):
    api.engine.says(model.reasoning.format("Hm.") + model.calls(FOUND))
    body = {"model": "tiny", "messages": HELLO, "tools": [CHAT.tool("grep", GREP)], "stream": False}
    message = api.post("/api/chat", body).json()["message"]
    assert [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]] == [FOUND]
    assert (message["content"], message.get("thinking", "")) == ("", "Hm." * bool(model.reasoning))


def sampled_under_the_grammar(api, template, seed):
    return lambda _: random_tokens(api.engine.requests[-1].grammar, seed, template)


@templates(DISTINCT)
@pytest.mark.parametrize("choice", ["required", "edit"])
def test_whatever_a_forced_calls_grammar_allows_is_a_valid_call(api, template, model, choice):
    tools = {"edit": EDIT, "edit_all": EDIT}
    for seed in range(4):
        thinks = bool(model.reasoning) and seed % 2 == 0
        api.engine.says(*[thinking(model, "Hm.")] * thinks, sampled_under_the_grammar(api, template, seed))
        said = CHAT.ask(api, tools=tools, choice=choice, reasoning_effort="low" if thinks else "none")
        assert (said.text, said.reasoning, said.finish_reason) == ("", "Hm." * thinks, "tool_calls")
        for name, arguments in said.calls:
            jsonschema.validate(arguments, tools[name])
        assert choice == "required" or [name for name, _ in said.calls] == ["edit"]
    grammar = api.engine.requests[-1].grammar
    count = 2 if choice == "required" and model.parallel else 1
    good, bad = (model.calls(*[("edit", {"path": path, "force": True})] * count) for path in ("/a", "a"))
    assert good.startswith(grammar.written) and allows(grammar, good.removeprefix(grammar.written), template)
    assert not allows(grammar, bad.removeprefix(grammar.written), template)


@templates(DISTINCT)
def test_a_response_format_is_enforced_after_the_reasoning(api, template, model):
    for seed, thinks in enumerate({False, bool(model.reasoning)}):
        api.engine.says(*[thinking(model, "Hm.")] * thinks, sampled_under_the_grammar(api, template, seed))
        said = CHAT.ask(api, reasoning_effort="low" if thinks else "none", **JSON_ANSWER)
        jsonschema.validate(json.loads(said.text), EDIT)
        assert said.reasoning == "Hm." * thinks


@templates(DISTINCT)
def test_a_strict_tool_is_constrained_and_text_is_not(api, template, model):
    good, bad = (model.calls(("edit", {"path": path})) for path in ("/a", "a"))
    reply = model.preamble.format("Look.") + good
    api.engine.says(after_prompt(reply))
    tool = {"type": "function", "function": {"name": "edit", "parameters": EDIT, "strict": True}}
    answer = api.post(CHAT.route, CHAT.body(reasoning_effort="none") | {"tools": [tool]}).json()
    assert CHAT.read(answer) == Said("Look.", "", [("edit", {"path": "/a"})], "tool_calls")
    grammar = api.engine.requests[-1].grammar

    def unwritten(call):
        return call.partition(grammar.written)[2] if grammar.written else call.lstrip("\n")

    assert allows(grammar, unwritten(good), template)
    assert not allows(grammar, unwritten(bad), template)
    if template in (GPT_OSS, GLIMMER):  # no tag opens a call, so the grammar covers the whole reply
        assert allows(grammar, reply, template) and allows(grammar, model.answer.format("{ any"), template)
    else:
        assert api.engine.requests[0].grammar is None


@templates(DISTINCT)
def test_no_call_is_possible_with_a_tool_choice_of_none(api, template, model):
    api.engine.says(model.answer.format("Yes."))
    assert CHAT.ask(api, tools=TOOLS, choice="none", reasoning_effort="none") == Said("Yes.")
    [request], call = api.engine.requests, model.calls(FOUND)
    if request.grammar:
        assert allows(request.grammar, model.answer.format("Yes."), template)
        assert not allows(request.grammar, call, template)
    elif template in (NEMOTRON2, FIREFUNCTION, DEEPSEEK_V4, DEEPSEEK_V41):  # an opener of several tokens has no ban
        assert "grep" not in api.engine.prompts[0]
    else:
        assert list(request.sampling.logit_bias) == api.tokenizer.encode(call)[:1]


@templates(DISTINCT)
def test_a_reply_ends_at_its_first_call_if_only_one_is_allowed(api, model):
    api.engine.says(model.reasoning.format("Hm.") + model.calls(*calls_of(model)))
    assert CHAT.ask(api, tools=TOOLS, parallel_tool_calls=False).calls == [FOUND]


@templates(REASONING)
def test_reasoning_is_closed_at_its_budget_and_the_model_answers(api, model):
    api.engine.says(model.reasoning.format("so " * 200), "Yes.")
    said = CHAT.ask(api, reasoning_effort="low", token_limit=100)
    assert said.text == "Yes." and said.reasoning.startswith("so so")
    assert api.engine.prompts[1].endswith(model.reasoning.partition("{}")[2] + model.answer.format(""))


@templates([GPT_OSS, GLIMMER])
def test_after_its_budget_a_model_of_messages_may_call_but_not_reason_for_ever(api, model):
    endless = model.reasoning.format("so " * 200)
    budget = {"thinking": {"type": "enabled", "budget_tokens": 30}, "tools": TOOLS}
    api.engine.says(endless, model.calls(FOUND))
    assert CHAT.ask(api, **budget).calls == [FOUND]
    api.engine.says(endless, endless, "Yes.")
    assert CHAT.ask(api, **budget).text == "Yes."
    assert api.engine.prompts[-1].endswith(model.answer.format(""))


@pytest.mark.parametrize(
    ("template", "without_tools", "with_tools"),
    [
        (GPT_OSS, "assistant<|channel|>final<|message|>", "analysis<|message|><|end|><|start|>assistant"),
        (GLIMMER, "assistant to=user<|message|>", "to=self<|message|><|eom|><|start|>assistant"),
        (MINISTRAL, "[/INST][THINK][/THINK]", "[/INST][THINK][/THINK]"),
        (GLM, "<|assistant|></think>", "<|assistant|></think>"),
    ],
)
def test_thinking_is_turned_off_even_where_the_template_has_no_switch(api, model, without_tools, with_tools):
    api.engine.says("Yes.", model.answer.format("Yes."))
    assert CHAT.ask(api, reasoning_effort="none") == CHAT.ask(api, reasoning_effort="none", tools=TOOLS) == Said("Yes.")
    assert api.engine.prompts[0].endswith(without_tools) and api.engine.prompts[1].endswith(with_tools)


@pytest.mark.parametrize(("template", "line"), [(GPT_OSS, "Reasoning: {}\n"), (GLIMMER, "Reasoning strength: {}.")])
def test_the_effort_reaches_the_system_message(api, model, line):
    for asked, told in {"none": "low", "minimal": "low", "medium": "medium", "high": "high", "max": "high"}.items():
        CHAT.ask(api, reasoning_effort=asked)
        assert line.format(told) in api.engine.prompts[-1]


@templates([GPT_OSS, GLIMMER])
def test_a_partial_answer_is_continued_in_its_message_and_cannot_turn_into_a_call(api, model):
    api.engine.says(" blue.")
    history = [*HELLO, {"role": "assistant", "content": "It is"}]
    assert MESSAGES.ask(api, messages=history, tools=TOOLS) == Said(" blue.")
    assert api.engine.prompts[0].endswith(model.answer.format("It is"))
    assert list(api.engine.requests[0].sampling.logit_bias) == api.tokenizer.encode("<|start|>")


@templates([GPT_OSS, GLIMMER, MINISTRAL, "LFM2.5-8B-A1B"])
def test_tags_that_ordinary_tokens_spell_are_text(api, model):
    spelled = " ".join(model.control.split()) + model.calls(DATE)
    reply = model.reasoning.format("\0") + model.preamble.format("\0") + model.calls(("grep", {"text": "@"}))
    escaped, argument = api.tokenizer.escape(spelled), model.control
    api.engine.says(reply.replace("\0", f"See {escaped}.").replace("@", api.tokenizer.escape(argument)))
    text = f"See {spelled}."
    assert CHAT.ask(api, tools=TOOLS, stream=True) == Said(text, text, [("grep", {"text": argument})], "tool_calls")


@templates([GPT_OSS])
def test_logprobs_and_inline_reasoning_have_no_message_headers(api, model):
    api.engine.says(model.reasoning.format("Hm.") + model.answer.format("Yes."))
    body = CHAT.body(reasoning_effort="low", logprobs=True, reasoning_format="none")
    [choice] = api.post(CHAT.route, body).json()["choices"]
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == "Yes."
    assert choice["message"]["content"] == "<think>\nHm.\n</think>\n\nYes."


@templates([GPT_OSS])
def test_harmonys_snapshots_lie_where_the_next_question_diverges(api, model):
    """The template drops the reasoning of a finished turn, and a sliding window's cache cannot rewind."""
    history = [{"role": "system", "content": "Be brief."}, *HELLO]
    for reply in (model.calls(FOUND), model.answer.format("Done.")):
        api.engine.says(model.reasoning.format("Hm.") + reply)
        history = continued(CHAT, history, api.post(CHAT.route, CHAT.body(tools=TOOLS, messages=history)).json())
    CHAT.ask(api, tools=TOOLS, messages=[*history, *HELLO])
    _, request, following = api.engine.requests
    prefixes = [api.tokenizer.decode(request.prompt[:length], control=True) for length in request.snapshots]
    ends = ("} // namespace functions", "Hello<|end|>", '"three lines"<|end|>')
    assert len(prefixes) == 3 and all(map(str.endswith, prefixes, ends))
    assert api.engine.prompts[2].startswith(prefixes[1]) and "Hm." not in api.engine.prompts[2]
    assert following.pinned == request.snapshots[0]


@templates([GPT_OSS])
def test_gpt_oss_is_shown_an_optional_enum(api, model):
    unit = {"anyOf": [{"type": "string", "enum": ["kg", "lb"]}, {"type": "null"}], "default": None}
    CHAT.ask(api, tools={"weigh": {"type": "object", "properties": {"unit": unit}}})
    assert 'unit?: "kg" | "lb", // default: null' in api.engine.prompts[0]


@templates([GLM])
def test_glm_keeps_old_reasoning_unless_it_is_told_to_clear_it(api, model):
    history = [*HELLO, {"role": "assistant", "content": "Hi.", "reasoning_content": "Hm."}, *HELLO]
    for variables, is_kept in (({}, True), ({"clear_thinking": True}, False), ({"preserve_thinking": False}, False)):
        CHAT.ask(api, messages=history, chat_template_kwargs=variables)
        assert ("Hm." in api.engine.prompts[-1]) == is_kept


@pytest.mark.parametrize(("template", "name"), [(GPT_OSS, "a b"), (MINISTRAL, "a[ARGS]"), ("LFM2-8B-A1B", "a(")])
def test_a_name_that_the_format_cannot_hold_is_refused(api, model, name):
    error = api.post(CHAT.route, CHAT.body(tools={name: GREP})).json()["error"]
    assert error["param"] == "tools" and "cannot write the name" in error["message"]


@pytest.mark.parametrize(
    ("name", "cause"), [("google-gemma-2-2b-it", "takes no tools"), ("Kimi-K2-Instruct", "that luce can parse")]
)
def test_tools_are_refused_with_the_cause(api, dialect, name, cause):
    """Gemma 3's template has Gemma 2's turns, and no tools either."""
    api.use(name)
    response = api.post(dialect.route, dialect.body(tools=TOOLS))
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_gemma_4_e2b_answers_with_thinking_off_and_no_empty_thought(api):
    api.use("gemma-without-empty-thought")
    assert CHAT.ask(api, tools=TOOLS, reasoning_effort="none") == Said("Hello.")
    assert api.engine.prompts[0].endswith("<|turn>model\n") and len(api.engine.requests) == 1
