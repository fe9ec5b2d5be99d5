"""Which calls a reply may make, and how each dialect shows them."""

import pytest
from gguf import TokenType

from support.chat_formats import json_call, laguna_call, llama_call, xml_call
from support.dialects import CHAT, GREP, MESSAGES, RESPONSES, TOOLS, Said, frames
from support.scripted import gemma_call, scripted_model

CALL, FOUND = xml_call("grep", text="a"), ("grep", {"text": "a"})
WITHOUT_REASONING = {"tools": TOOLS, "reasoning_effort": "none"}
WRITERS = {
    "qwen-xml": xml_call,
    "hermes-json": json_call,
    "laguna": laguna_call,
    "gemma4": gemma_call,
    "llama3-json": llama_call,
}


@pytest.mark.parametrize(
    ("name", "call_format", "supports_reasoning", "keeps_reasoning", "system_in_place"),
    [
        ("Qwen3.5-4B", "qwen-xml", True, False, False),
        ("preserving", "qwen-xml", True, True, False),
        ("Qwen3-Coder", "qwen-xml", False, False, True),
        ("Qwen-Qwen3-0.6B", "hermes-json", True, False, True),
        ("Qwen-Qwen2.5-7B-Instruct", "hermes-json", False, False, True),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "hermes-json", False, False, True),
        ("poolside-Laguna-S-2.1", "laguna", True, True, True),
        ("poolside-Laguna-XS-2.1", "laguna", True, True, True),
        ("google-gemma-4-31B-it", "gemma4", True, False, True),
        ("Qwen-QwQ-32B", "hermes-json", True, False, True),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", None, True, False, False),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama3-json", False, False, True),
        ("meta-llama-Llama-3.2-3B-Instruct", "llama3-json", False, False, True),
        ("meta-llama-Llama-3.3-70B-Instruct", "llama3-json", False, False, True),
        ("smollm3-like", "hermes-json", True, False, False),
        ("smollm3-like-xml-tools", "hermes-json", True, False, False),
        ("HuggingFaceTB-SmolLM3-3B", None, True, False, False),  # llama.cpp's copy is edited, and lists no tools
        ("plain", None, False, False, True),
    ],
)
def test_the_parser_is_chosen_from_the_template(
    api, name, call_format, supports_reasoning, keeps_reasoning, system_in_place
):
    api.use(name)
    assert [*api.http.get("/props").json()["template"].values()] == [
        call_format,
        supports_reasoning,
        keeps_reasoning,
        system_in_place,
    ]
    if call_format:
        api.engine.says(WRITERS[call_format]("grep", text="a"))
        assert CHAT.ask(api, **WITHOUT_REASONING).calls == [FOUND]
    else:
        error = api.post(CHAT.route, CHAT.body(tools=TOOLS)).json()["error"]
        assert (error["param"], error["code"]) == ("tools", "unsupported_parameter")


def test_tags_that_are_control_tokens_are_still_parsed(api):
    api.service.model = scripted_model("Qwen3.5-4B", api.config, tag_type=TokenType.CONTROL)
    api.engine.says(f"Hm.</think>{CALL}")
    assert CHAT.ask(api, tools=TOOLS) == Said("", "Hm.", [FOUND], "tool_calls")


def test_with_no_tools_a_call_is_text(api):
    api.engine.says(CALL)
    assert CHAT.ask(api) == Said(CALL)


def test_choosing_none_keeps_the_prompt_and_bans_the_opening_token(api, dialect):
    api.engine.says(CALL.removeprefix("<tool_call>\n"))
    assert (
        dialect.ask(api, **WITHOUT_REASONING).calls and not dialect.ask(api, **WITHOUT_REASONING, choice="none").calls
    )
    free, forbidden = api.engine.requests
    [opener] = api.tokenizer.encode("<tool_call>")
    assert free.prompt == forbidden.prompt and not free.sampling.logit_bias
    assert forbidden.sampling.logit_bias[opener] < -1000


@pytest.mark.parametrize(("choice", "opening"), [("grep", "<function=grep>\n"), ("required", "<function")])
def test_a_forced_call_is_started_in_the_prompt(api, dialect, stream, choice, opening):
    api.engine.says(CALL.partition(opening)[2] + "\n" + xml_call("date"))
    said = dialect.ask(api, stream=stream, **WITHOUT_REASONING, choice=choice)
    assert said == Said(calls=[FOUND] if choice == "grep" else [FOUND, ("date", {})], finish_reason="tool_calls")
    assert api.engine.prompts[0].endswith(f"</think>\n\n<tool_call>\n{opening}")


@pytest.mark.parametrize("reasoning_text", ["Hm.\n</think>\n\nHello!", "Hm."])
@pytest.mark.parametrize("group", [1, 100])
@pytest.mark.parametrize(
    ("template", "opening", "rest"),
    [
        ("Qwen3.5-4B", "<function=grep>\n", "<parameter=text>\na\n</parameter>\n</function>\n</tool_call>"),
        ("Qwen-Qwen3-0.6B", '{"name": "grep", "arguments":', ' {"text": "a"}}\n</tool_call>'),
    ],
)
def test_a_forced_call_follows_the_reasoning(api, reasoning_text, group, template, opening, rest):
    api.service.model = scripted_model(template, api.config)
    api.engine.says(reasoning_text, rest)
    api.engine.group = group
    assert CHAT.ask(api, tools=TOOLS, choice="grep") == Said("", "Hm.", [FOUND], "tool_calls")
    first, second = api.engine.prompts
    assert first.endswith("<think>\n") and second == f"{first}Hm.\n</think>\n\n<tool_call>\n{opening}"


def test_without_parallel_calls_the_reply_ends_at_the_first(api, dialect):
    api.engine.says(f"{CALL}\n{CALL}")
    single = {"tool_choice": {"disable_parallel_tool_use": True}} if dialect is MESSAGES else {}
    said = dialect.ask(api, **WITHOUT_REASONING, parallel_tool_calls=False, **single)
    assert (said.calls, said.finish_reason, said.tokens) == ([FOUND], "tool_calls", len(api.tokenizer.encode(CALL)))


@pytest.mark.parametrize("by_token_limit", [True, False])
def test_a_truncated_call_is_never_runnable(api, dialect, stream, by_token_limit):
    start = "<tool_call>\n<function=grep>\n<parameter=text>\nrm /tm"
    api.engine.says(start + "p/a" * by_token_limit)
    said = dialect.ask(
        api, stream=stream, **WITHOUT_REASONING, token_limit=len(api.tokenizer.encode(start)) if by_token_limit else 999
    )
    shown = [] if dialect is MESSAGES and not stream else [("grep", '{"text": "rm /tm')]
    assert said == Said(calls=shown, finish_reason="length")


def test_offering_a_huge_or_strict_schema_never_fails(api, dialect):
    name = f"write{type(dialect).__name__}"
    tool = dialect.tool(name, {"type": "object", "properties": {"text": {"type": "string", "maxLength": 524288}}})
    tool.get("function", tool)["strict"] = True
    assert api.post(dialect.route, dialect.body() | {"tools": [tool]}).status_code == 200
    assert "524288" in api.engine.prompts[0]


def test_hosted_tools_are_skipped_and_logged(api, dialect, capsys):
    kind = f"web_search_{type(dialect).__name__}"
    body = dialect.body(tools=TOOLS)
    api.post(dialect.route, body)
    api.post(dialect.route, body | {"tools": [{"type": kind, "name": "search"}, *body["tools"]]})
    assert api.engine.prompts[0] == api.engine.prompts[1] and kind in capsys.readouterr().err


def test_namespaces_and_custom_tools_are_flattened_and_restored(api, stream):
    space = {"type": "namespace", "name": "mcp__files__", "tools": [RESPONSES.tool("grep", GREP)]}
    patcher = {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": "start: PATCH"}}
    items = [{"type": "additional_tools", "role": "developer", "tools": [patcher]}, {"role": "user", "content": "Go"}]
    calls = xml_call("mcp__files__grep", text="12") + "\n" + xml_call("patch", input=' *** "a"\n')
    api.engine.says(calls)
    body = {"input": items, "tools": [space], "stream": stream, "reasoning": {"effort": "none"}}
    response = api.post(RESPONSES.route, body)
    function, custom = (RESPONSES.fold(frames(response)) if stream else response.json())["output"]
    assert (function["name"], function["namespace"], function["arguments"]) == (
        "grep",
        "mcp__files__",
        '{"text": "12"}',
    )
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", ' *** "a"\n')

    api.service.model = scripted_model("Qwen3.5-4B", api.config)  # which must render the history itself
    results = [
        {"type": f"{c['type']}_output", "call_id": c["call_id"], "output": c["name"]} for c in (custom, function)
    ]
    api.post(RESPONSES.route, body | {"input": [*items, function, custom, *results]})
    assert "start: PATCH" in api.engine.prompts[0]
    assert f"{calls}<|im_end|>\n<|im_start|>user\n<tool_response>\ngrep\n</tool_response>" in api.engine.prompts[1]


def test_a_namespace_is_allowed_whole_and_a_stray_call_of_another_tool_is_text(api):
    space = {"type": "namespace", "name": "files", "description": "", "tools": [RESPONSES.tool("grep", GREP)]}
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "files"}]}
    body = RESPONSES.body(reasoning_effort="none", tool_choice=choice) | {"tools": [space, RESPONSES.tool("date", {})]}
    for name, kind in (("files__grep", "function_call"), ("date", "message")):
        api.engine.says(xml_call(name).removeprefix("<tool_call>\n"))
        reply = api.post(RESPONSES.route, body).json()
        assert ([item["type"] for item in reply["output"]], reply["tool_choice"]) == ([kind], choice)
