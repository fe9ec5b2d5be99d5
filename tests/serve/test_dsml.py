"""What is particular to DeepSeek V4's calls and histories. test_tool_loops.py has the rest."""

import pytest

from luce.serve.parsing.dsml_calls import DSML_V4_CALLS
from support.chat_formats import CHAT_FORMATS, DEEPSEEK_V4, DEEPSEEK_V41, DSML
from support.dialects import CHAT, GREP, HELLO, TOOLS, Said
from support.grammars import allows
from support.parsing import parse_every_way

V4, FOUND = CHAT_FORMATS[DEEPSEEK_V4], ("grep", {"limit": 5})
STRICT = {"tools": [{"type": "function", "function": {"name": "grep", "parameters": GREP, "strict": True}}]}


@pytest.fixture(params=[DEEPSEEK_V4, DEEPSEEK_V41])
def template(api, request):
    api.use(request.param)
    return request.param


@pytest.mark.parametrize(
    ("key", "attribute", "text", "value"),
    [
        ("unknown", ' string="true"', "5", "5"),
        ("unknown", ' string="false"', "5", 5),
        ("text", ' string="true"', "\n a </parameter>\n", "\n a </parameter>\n"),
        ("text", ' string="false"', '"a\\n"', "a\n"),
        ("text", ' string="false"', "no JSON", "no JSON"),
        ("text", "", "5", "5"),
        ("limit", ' string="true"', "5", 5),
        ("exact", "", "True", True),
    ],
)
def test_the_attribute_types_a_value_unless_it_is_missing_or_contradicts_the_schema(key, attribute, text, value):
    invoke = f'<{DSML}invoke name="grep">\n<{DSML}parameter name="{key}"{attribute}>{text}</{DSML}parameter>\n'
    block = V4.around_calls.format(f"{invoke}</{DSML}invoke>")
    assert parse_every_way(block, DSML_V4_CALLS) == [("grep", {key: value})]


def test_a_block_may_lack_its_tags_but_a_call_may_not():
    invoke = V4.call("grep", limit=5)
    assert parse_every_way(f"Look.\n{invoke}\n{invoke}", DSML_V4_CALLS) == ["Look.", FOUND, FOUND]
    cut = V4.calls(FOUND, ("grep", {"text": "abc"})).partition("bc")[0]
    assert parse_every_way(cut, DSML_V4_CALLS) == [FOUND, ("grep", '{"text": "a', "truncated")]


def test_markup_that_ordinary_tokens_spell_is_text(api, template):
    model = CHAT_FORMATS[template]
    spelled = model.calls(FOUND).strip()
    reply = "Hm.</think>See \0." + model.calls(("grep", {"text": "\0"}))
    api.engine.says(reply.replace("\0", api.tokenizer.escape(spelled)))
    said = CHAT.ask(api, tools=TOOLS, stream=True)
    assert said == Said(f"See {spelled}.", "Hm.", [("grep", {"text": spelled})], "tool_calls")


def test_the_engine_pauses_at_the_control_token_for_a_lazy_grammar(api, template):
    model = CHAT_FORMATS[template]
    start, token, rest = model.calls(("grep", {"text": "</a>"}), ("grep", {})).partition(DSML)
    api.engine.says(start + token, rest)
    assert len(CHAT.read(api.post(CHAT.route, CHAT.body(reasoning_effort="none") | STRICT).json()).calls) == 2
    first, second = api.engine.requests
    assert first.pause.tokens == {api.tokenizer.special_token(DSML)} and allows(second.grammar, rest, template)


def test_a_forced_call_starts_as_the_model_starts_one(api, template):
    written = CHAT_FORMATS[template].calls(FOUND)
    head = written[: written.index('grep">\n')] + 'grep">\n'
    api.engine.says(written.removeprefix(head))
    assert CHAT.ask(api, tools=TOOLS, choice="grep", reasoning_effort="none") == Said("", "", [FOUND], "tool_calls")
    assert api.engine.prompts[0].endswith(f"</think>{head}")


@pytest.mark.parametrize("tools", [TOOLS, None], ids=["tools", "none"])
def test_reasoning_that_the_client_dropped_is_replayed_only_with_tools(api, template, tools):
    api.engine.says("Hm.</think>Hi.")
    for history in (HELLO, [*HELLO, {"role": "assistant", "content": "Hi."}, *HELLO]):
        CHAT.ask(api, tools=tools, messages=history, reasoning_effort="low")
    first, second = api.engine.prompts
    assert second.startswith(first + "Hm.</think>Hi." if tools else first.removesuffix("<think>") + "</think>Hi.")
    assert api.engine.requests[0].snapshots[-1] == len(api.engine.requests[0].prompt) - 1


def test_a_later_system_message_leaves_the_start_of_the_prompt_alone(api, template):
    for history in (HELLO, [*HELLO, {"role": "system", "content": "Be brief."}]):
        CHAT.ask(api, messages=history)
    first, second = (prompt.partition("Hello") for prompt in api.engine.prompts)
    assert first[0] == second[0] and "Be brief." in second[2]


def test_an_integer_beyond_64_bits_in_a_schema_is_rendered(api, template):
    CHAT.ask(api, tools={"count": {"type": "object", "properties": {"n": {"type": "integer", "maximum": 10**30}}}})
    assert '"maximum": 1e+30' in api.engine.prompts[0]


def test_an_effort_that_the_encoding_lacks_is_refused_with_the_choices(api, template):
    response = api.post(CHAT.route, CHAT.body(chat_template_kwargs={"reasoning_effort": 30}))
    assert response.status_code == 400 and "low, high, xhigh, max" in response.text
