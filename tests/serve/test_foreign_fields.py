"""The request fields of llama.cpp, vLLM, SGLang, OpenRouter and Mistral are honoured, refused by name, or logged."""

import json

import pytest

from luce.engine.runtime.sampling import BANNED
from support.chat_formats import xml_call
from support.dialects import CHAT, HELLO, MESSAGES, RESPONSES, TOOLS, Said
from support.grammars import allows
from support.server import eventually

SCHEMA = {"type": "integer", "maximum": 5}
GBNF = 'root ::= [1-5] | "a b"'
# These are the servers' defaults, which their clients send in full.
NEUTRAL = {
    **dict.fromkeys(("n_predict", "seed", "top_n_sigma", "t_max_predict_ms", "reasoning_budget_tokens"), -1),
    **dict.fromkeys(("dry_multiplier", "mirostat", "xtc_probability", "n_probs", "min_tokens", "n_indent"), 0),
    **dict.fromkeys(("typical_p", "n", "best_of", "length_penalty"), 1),
    **dict.fromkeys(("grammar", "guided_regex", "json_schema", "chat_template"), ""),
    **dict.fromkeys(("use_beam_search", "safe_prompt", "echo", "post_sampling_probs", "grammar_lazy"), False),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt", "cache_prompt", "include_reasoning"), True),
    **{name: [] for name in ("bad_words", "logit_bias", "stop_token_ids", "guided_choice", "allowed_token_ids")},
    **dict.fromkeys(("guided_json", "structured_outputs", "prompt_logprobs", "random_seed", "regex")),
    **{"lora": [{"id": 0, "scale": 0.0}], "lora_path": [None], "watermark": {"enabled": False}, "dry_base": 1.75},
}


def test_neutral_values_pass_and_change_nothing(api, dialect, capsys):
    assert dialect.ask(api, **NEUTRAL) == dialect.ask(api) == Said("Hello.")
    neutral, plain = (
        vars(request) | vars(request.sampling) | {"seed": 0, "sampling": 0} for request in api.engine.requests
    )
    assert neutral == plain and "is ignored" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lora", [{"id": 0, "scale": 0.5}]),
        ("lora_path", "adapter"),
        ("bad_words", ["no way"]),
        ("image_data", [{"id": 1, "data": "AAAA"}]),
        ("stop_regex", "a+"),
        ("use_beam_search", True),
        ("chat_template", "{{ messages }}"),
        ("input_ids", [0]),
        ("safe_prompt", True),
    ],
)
def test_a_field_that_cannot_be_met_is_refused_by_name(api, name, value):
    error = api.post(CHAT.route, CHAT.body(**{name: value})).json()["error"]
    assert (error["param"], error["code"]) == (name, "unsupported_parameter")


def test_a_missing_sampler_is_logged(api, capsys):
    assert CHAT.ask(api, dry_multiplier=0.8, typical_p=0.9) == Said("Hello.")
    lines = []
    eventually(lambda: lines.append(capsys.readouterr().err) or "'typical_p' is ignored" in "".join(lines))
    assert "'dry_multiplier' is ignored" in "".join(lines)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"n_predict": 7}, {"max_tokens": 7}),
        ({"n_predict": 7, "max_tokens": -1}, {"max_tokens": 7}),
        ({"max_tokens": -1}, {"max_tokens": 32768}),
        ({"random_seed": 5}, {"seed": 5}),
        ({"min_tokens": 3}, {"min_tokens": 3}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 64}, {"repetition_penalty": 1.2, "repetition_window": 64}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        ({"logit_bias": [[5, False], ["1", 2], [6, -500]]}, {"logit_bias": {5: BANNED, ord("1"): 2, 6: -100}}),
        ({"logit_bias": {"5": 0, "!": 1}}, {"logit_bias": {5: 0, ord("!"): 1}}),
        ({"allowed_token_ids": [5, 6], "logit_bias": {"5": 1}}, {"logit_bias": {5: 1 - BANNED, 6: -BANNED}}),
        ({"stop_token_ids": [5], "ignore_eos": True}, {"stop_tokens": {5}}),
    ],
)
def test_each_spelling_reaches_the_engine(api, dialect, fields, expected):
    dialect.ask(api, **fields)
    [request] = api.engine.requests
    assert {name: (vars(request) | vars(request.sampling))[name] for name in expected} == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"json_schema": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA}},
        {"guided_regex": "^[1-5]$"},
        {"regex": "[1-5]|a/b"},
        {"structured_outputs": {"regex": "[1-5]"}},
        {"guided_choice": ["3", "33"]},
        {"structured_outputs": {"choice": ["3"]}},
        {"grammar": GBNF},
        {"ebnf": GBNF},
        {"guided_grammar": "start: DIGIT\nDIGIT: /[1-5]/"},
        {"structured_outputs": {"grammar": GBNF}},
        {"response_format": {"type": "grammar", "grammar": GBNF}},
    ],
    ids=str,
)
def test_each_spelling_of_a_constraint_becomes_a_grammar(api, fields):
    CHAT.ask(api, **fields)
    assert api.post("/v1/completions", {"prompt": "a"} | fields).status_code == 200
    for request in api.engine.requests:
        assert [text for text in ("3", "7", "3 3", "") if allows(request.grammar, text)] == ["3"]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop_token_ids": [ord("!")]}, "1,2"),
        ({"stop_token_ids": [ord("!")], "include_stop_str_in_output": True}, "1,2!"),
        ({"stop_sequences": [","]}, "1"),
        ({"stop": ",", "no_stop_trim": True}, "1,"),
        ({"stop": ",", "min_tokens": 2}, "1,2!3"),
        ({"stop": "<|im_start|>"}, "1,2!3,"),
        ({"stop": ",<|im_start|>4"}, "1,2!3"),
        ({"stop": ["im_start", "<|im_start|>5"]}, "1,2!3,4"),
        ({"skip_special_tokens": False}, "1,2!3,<|im_start|>4"),
    ],
)
def test_where_the_text_stops(api, dialect, stream, fields, text):
    api.engine.says("1,2!3,<|im_start|>4")
    assert dialect.ask(api, stream=stream, **fields) == Said(text)


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({"enable_thinking": False, "reasoning_effort": "high"}, None),
        ({"chat_template_kwargs": {"thinking": False}}, None),
        ({"reasoning": {"enabled": False}}, None),
        ({"reasoning": {"max_tokens": 50}}, 50),
        ({"thinking_token_budget": 50}, 50),
        ({"reasoning_budget_tokens": 50}, 50),
        ({"custom_params": {"thinking_budget": 50}}, 50),
        ({"reasoning_effort": 0.2}, 4096),
    ],
)
def test_each_spelling_of_thinking(api, fields, budget):
    CHAT.ask(api, tools=TOOLS, **fields)
    assert api.engine.requests[0].pause.after == budget
    assert api.engine.prompts[0].endswith("<think>\n" if budget else "</think>\n\n")


@pytest.mark.parametrize(
    "fields", [{"enable_thinking": True}, {"reasoning": {"enabled": True}}, {"prompt_mode": "reasoning"}]
)
def test_each_spelling_that_turns_thinking_on(api, fields):
    CHAT.ask(api, **fields)
    assert api.engine.prompts[0].endswith("<think>\n")


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"include_reasoning": False}, "Hi."),
        ({"reasoning": {"exclude": True}}, "Hi."),
        ({"reasoning_format": "none"}, "<think>\nHm.\n</think>\n\nHi."),
        ({"separate_reasoning": False}, "<think>\nHm.\n</think>\n\nHi."),
    ],
)
def test_the_reasoning_can_be_left_out_or_left_in_the_text(api, stream, fields, text):
    api.engine.says("Hm.\n</think>\n\nHi.")
    assert CHAT.ask(api, stream=stream, enable_thinking=True, **fields) == Said(text)


@pytest.mark.parametrize(
    ("last", "fields", "ending", "said"),
    [
        ({"content": "So", "reasoning_content": "Hm."}, {}, "<think>\nHm.\n</think>\n\nSo", Said("a</think>b")),
        ({"reasoning_content": "Hm"}, {}, "<think>\nHm", Said("b", "a")),
        ({"reasoning": "Hm"}, {"continue_final_message": "content"}, "Hm\n</think>\n\n", Said("a</think>b")),
        ({"content": "So"}, {"echo": True}, "</think>\n\nSo", Said("Soa</think>b")),
        ({"content": "So", "prefix": True}, {"continue_final_message": None}, "\n\nSo", Said("Soa</think>b")),
    ],
)
def test_a_continued_message_keeps_its_reasoning(api, stream, last, fields, ending, said):
    api.engine.says("a</think>b")
    fields = {"messages": [*HELLO, {"role": "assistant"} | last], "continue_final_message": True} | fields
    assert CHAT.ask(api, stream=stream, **fields) == said and api.engine.prompts[0].endswith(ending)


def test_a_continued_anthropic_message_keeps_its_reasoning(api):
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So"}]
    MESSAGES.ask(api, messages=[*HELLO, {"role": "assistant", "content": blocks}])
    assert api.engine.prompts[0].endswith("<think>\nHm.\n</think>\n\nSo")


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
    ],
)
def test_mistrals_and_openrouters_reasoning_comes_back_as_history(api, fields):
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "date"}}]}
    for reply in (call | fields, call | {"reasoning_content": "Hm."}):
        CHAT.ask(api, tools=TOOLS, messages=[*HELLO, reply, {"role": "tool", "tool_call_id": "a", "content": "1"}])
    assert api.engine.prompts[0] == api.engine.prompts[1] and "Hm." in api.engine.prompts[0]


def test_any_requires_a_call_of_a_tool_that_a_system_message_adds(api):
    system = {"role": "system", "content": "Be brief.", "tools": [CHAT.tool("date", TOOLS["date"])]}
    api.engine.says(xml_call("date").removeprefix("<tool_call>\n<function=date>\n"))
    assert CHAT.ask(api, messages=[system, *HELLO], tool_choice="any", enable_thinking=False).calls == [("date", {})]


def test_an_item_reference_names_its_remedy(api):
    response = api.post(RESPONSES.route, {"input": [{"type": "item_reference", "id": "rs_1"}]})
    assert "`store: false`" in response.json()["error"]["message"]
