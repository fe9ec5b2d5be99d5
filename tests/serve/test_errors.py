"""Invalid and unauthorised requests get a 4xx in their dialect's error format, and never reach the engine."""

import json
from contextlib import ExitStack

import pytest

from support.dialects import CHAT, HELLO, MESSAGES, RESPONSES, TOOLS, frames
from support.server import eventually

COMPLETE = "/v1/completions"
SCHEMA = {"type": "json_schema", "schema": {"type": "object", "not": {"required": ["a"]}}}
IMAGE = [{"role": "user", "content": [{"type": "image"}]}]
PDF = [{"role": "user", "content": [{"type": "document", "source": {"type": "base64", "data": "AAAA"}}]}]


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT.route, {"messages": []}, "messages"),
        (CHAT.route, {"messages": [{"role": "king", "content": "4"}]}, "messages[0].role"),
        (CHAT.route, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
        (CHAT.route, {"messages": IMAGE}, "messages[0].content[0].type"),
        (CHAT.route, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (CHAT.route, CHAT.body(tools={"a>b": {}}), "tools"),
        (CHAT.route, {"tool_choice": "required"}, "tool_choice"),
        (CHAT.route, {"tool_choice": "some"}, "tool_choice"),
        (CHAT.route, {"tool_choice": {"function": {}}}, "tool_choice.function.name"),
        (CHAT.route, CHAT.body(tools=TOOLS, choice="rm"), "tool_choice"),
        (CHAT.route, CHAT.body(tools=TOOLS, tool_choice={"type": "allowed_tools"}), "tool_choice"),
        (CHAT.route, CHAT.body(tools=TOOLS, tool_choice=CHAT.allowing("auto", "rm")), "tool_choice"),
        (CHAT.route, CHAT.body(tools=TOOLS, tool_choice=CHAT.allowing("required")), "tool_choice"),
        (CHAT.route, CHAT.body(tools=TOOLS, tool_choice=CHAT.allowing("any")), "tool_choice.allowed_tools.mode"),
        (CHAT.route, {"functions": [{}]}, "functions"),
        (CHAT.route, {"n": 129}, "n"),
        (MESSAGES.route, {"n": 2}, "n"),
        (CHAT.route, {"n": 2, "best_of": 3}, "best_of"),
        (CHAT.route, {"moderation": {"model": "any"}}, "moderation"),
        (CHAT.route, {"web_search_options": {}}, "web_search_options"),
        (CHAT.route, {"top_logprobs": 21}, "top_logprobs"),
        (CHAT.route, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT.route, {"response_format": {"type": "xml"}}, "response_format.type"),
        (CHAT.route, {"max_tokens": 0}, "max_tokens"),
        (CHAT.route, {"temperature": -1}, "temperature"),
        (CHAT.route, {"top_p": float("nan")}, "top_p"),
        (CHAT.route, {"stop": ["a"] * 65}, "stop"),
        (CHAT.route, {"stop": "a" * 1025}, "stop"),
        (CHAT.route, {"stop": [1]}, "stop[0]"),
        (CHAT.route, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (CHAT.route, {"logit_bias": {"5": "much"}}, "logit_bias.5"),
        (CHAT.route, {"stop_token_ids": [99999]}, "stop_token_ids"),
        (CHAT.route, {"allowed_token_ids": [-1]}, "allowed_token_ids"),
        (CHAT.route, {"guided_regex": "("}, "guided_regex"),
        (CHAT.route, {"guided_json": "{"}, "guided_json"),
        (CHAT.route, {"grammar": "root ::= ("}, "grammar"),
        (CHAT.route, {"json_schema": {}, "regex": "a"}, "regex"),
        (CHAT.route, {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        (CHAT.route, {"thinking": {"type": "deep"}}, "thinking.type"),
        (CHAT.route, {"chat_template_kwargs": {"enable_thinking": "no"}}, "chat_template_kwargs.enable_thinking"),
        (COMPLETE, {}, "prompt"),
        (COMPLETE, {"prompt": ""}, "prompt"),
        (COMPLETE, {"prompt": []}, "prompt"),
        (COMPLETE, {"prompt": [-1]}, "prompt"),
        (COMPLETE, {"prompt": [10**30]}, "prompt"),
        (COMPLETE, {"prompt": ["a", "b"], "n": 65}, "prompt"),
        (COMPLETE, {"prompt": "a", "logprobs": -1}, "logprobs"),
        (COMPLETE, {"prompt": [1] * 7000, "echo": True, "logprobs": 20}, "echo"),
        (RESPONSES.route, {"input": []}, "input"),
        (RESPONSES.route, {"input": IMAGE}, "input[0].content[0].type"),
        (RESPONSES.route, {"input": [{"type": "item_reference", "id": "a"}]}, "input"),
        (RESPONSES.route, {"input": [{"id": "a"}]}, "input"),
        (RESPONSES.route, {"input": [{"type": "configuration_update", "tools": {"replace": []}}]}, "input"),
        (RESPONSES.route, {"input": [*HELLO, {"type": "compaction_trigger"}]}, "input"),
        (RESPONSES.route, {"input": [{"content": [{"type": "input_video_reference"}]}]}, "input[0].content[0].type"),
        (RESPONSES.route, RESPONSES.body(tools=TOOLS, tool_choice=RESPONSES.allowing("auto", "rm")), "tool_choice"),
        (RESPONSES.route, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES.route, {"text": {"format": SCHEMA}}, "text.format"),
        (RESPONSES.route, {"tools": CHAT.body(tools=TOOLS)["tools"]}, "tools"),
        (RESPONSES.route, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (MESSAGES.route, {"messages": IMAGE}, "messages[0].content[0].type"),
        (MESSAGES.route, {"messages": PDF}, "messages[0].content[0].type"),
        (MESSAGES.route, {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        (MESSAGES.route, {"compaction": {"type": "summarize"}}, "compaction"),
        (MESSAGES.route, {"max_tokens": -2}, "max_tokens"),
        (MESSAGES.route, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (MESSAGES.route, {"output_config": {"format": SCHEMA}}, "output_config.format"),
        (MESSAGES.route, {"tools": [{"input_schema": {}}]}, "tools[0].name"),
        (MESSAGES.route, MESSAGES.body(tools=TOOLS, tool_choice={"type": "tool"}), "tool_choice"),
        (
            MESSAGES.route,
            MESSAGES.body(tools=TOOLS, choice="grep", messages=[*HELLO, {"role": "assistant", "content": "So"}]),
            "tool_choice",
        ),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(api, route, fields, param):
    response = api.post(route, {"messages": HELLO, "input": HELLO, "stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error.get("param", param)) == (400, "invalid_request_error", param)
    assert param in error["message"] and not api.engine.requests
    assert set(response.json()) == ({"type", "error"} if route == MESSAGES.route else {"error"})


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"a":' * 5000 + b"1" + b"}" * 5000], ids=len)
def test_a_malformed_body_is_a_400(api, dialect, body):
    response = api.http.post(dialect.route, content=body)
    assert (response.status_code, response.json()["error"]["message"][:13]) == (400, "request body:")


@pytest.mark.parametrize(("depth", "status"), [(190, 200), (210, 400)])
def test_the_limit_on_nesting(api, dialect, depth, status):
    schema = json.loads('{"a":' * depth + "1" + "}" * depth)
    assert api.post(dialect.route, dialect.body(tools={"deep": schema}, token_limit=1)).status_code == status


def test_a_byte_order_mark_and_a_lone_surrogate_are_accepted(api):
    body = json.dumps({"prompt": "😀 \ud83d \\ud83d \\\ude00"})
    assert api.http.post(COMPLETE, content=body.encode("utf-8-sig")).status_code == 200
    assert api.engine.prompts == ["😀 \ufffd \\ud83d \\\ufffd"]


def test_a_body_over_the_limit_is_a_413_with_or_without_a_length(api, dialect, monkeypatch):
    monkeypatch.setattr(api.config.serve, "body_mib", 1)
    for content in (b" " * (2**20 + 1), iter([b" " * 2**19] * 3)):
        response = api.http.post(dialect.route, content=content)
        assert response.status_code == 413 and "request_too_large" in response.json()["error"].values()


def test_codex_learns_of_an_overflow_from_the_stream(api, monkeypatch):
    monkeypatch.setattr(api.config.kv, "context", 4)
    last = frames(api.post(RESPONSES.route, RESPONSES.body(stream=True), headers={"originator": "codex_exec"}))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_a_full_queue_is_a_429_until_there_is_room(api, dialect, monkeypatch):
    monkeypatch.setattr(api.config.serve, "max_running", 1)
    monkeypatch.setattr(api.config.serve, "max_waiting", 1)
    api.engine.delay = 3600
    with ExitStack() as held:
        for _ in range(2):
            held.enter_context(api.http.stream("POST", dialect.route, json=dialect.body(stream=True)))
        response = api.post(dialect.route, dialect.body())
        assert (response.status_code, response.headers["retry-after"], len(api.engine.requests)) == (429, "2", 2)
        assert response.json()["error"]["type"] == "rate_limit_error"
        assert api.post("/v1/messages/count_tokens", {"messages": HELLO}).status_code == 200
    api.engine.delay = 0
    eventually(lambda: api.post(dialect.route, dialect.body()).status_code == 200)


def test_unknown_routes_have_the_error_format(api):
    assert "GET /v1/nothing" in api.http.get("/v1/nothing").json()["error"]["message"]
    assert api.http.get("/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    assert api.http.get(CHAT.route).status_code == 405


def test_the_api_key_guards_all_but_health_and_the_pages_files(api, monkeypatch):
    monkeypatch.setattr(api.config.serve, "api_key", "clé")
    key = "clé".encode()
    offers = [{}, {"Authorization": "Bearer cl"}, {"Authorization": b"bearer " + key}, {"x-api-key": key}]
    for route in ("/v1/models", "/props", "/metrics"):
        assert [api.http.get(route, headers=offer).status_code for offer in offers] == [401, 401, 200, 200]
    for route in (CHAT.route, COMPLETE, RESPONSES.route, MESSAGES.route, "/v1/messages/count_tokens"):
        assert api.post(route, {}).status_code == 401
    assert api.post(MESSAGES.route, {}).json()["error"]["type"] == "authentication_error"
    assert (api.http.get("/health").status_code, api.http.head("/").status_code) == (200, 200)


@pytest.mark.parametrize(
    ("headers", "allowed", "status"),
    [
        ({"Host": "LocalHost:8000"}, [], 200),
        ({"Host": "[::1]:8000"}, [], 200),
        ({"Host": "other.test"}, [], 403),
        ({"Host": "localhost.other.test"}, [], 403),
        ({"Host": "127.0.0.1.other.test:8000"}, [], 403),
        ({"Host": "[::1"}, [], 403),
        ({"Host": "box.test:8000"}, ["Box.test"], 200),
        ({"Host": "other.test"}, ["*"], 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, [], 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, [], 403),
        ({"Origin": "https://other.test"}, ["*"], 403),
        ({"Origin": "null"}, [], 403),
        ({"Origin": "https://box.test"}, ["box.test"], 200),
    ],
)
def test_foreign_hosts_and_pages_are_refused(api, headers, allowed, status, monkeypatch):
    """Only the headers are foreign: the connection is to the test's own server."""
    monkeypatch.setattr(api.config.serve, "allowed_hosts", allowed)
    responses = [api.http.get(route, headers=headers) for route in ("/", "/health", "/props")]
    responses.append(api.post(CHAT.route, CHAT.body(), headers=headers))
    assert [response.status_code for response in responses] == [status] * 4
    responses.append(api.http.options(CHAT.route, headers=headers | {"Access-Control-Request-Method": "POST"}))
    assert not any(name.startswith("access-control") for response in responses for name in response.headers)
