"""The HTTP layer over a scripted engine, which gives exact control of tokens and their timing."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from luce.conf.schema import Config
from luce.engine.process import EngineDown
from luce.engine.requests import Finish, Update
from luce.serve.app import create_app
from luce.serve.model import Model

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


class ScriptedEngine:
    """After `delay`, says `tokens` in groups of `group`, then ends with `ending`."""

    def __init__(self):
        self.plan = SimpleNamespace(request_context=200)
        self.tokens, self.group, self.delay, self.ending = [], 1, 0, Finish.LENGTH
        self.requests, self.listeners = [], {}

    def submit(self, request, listener):
        key = len(self.requests)
        self.requests.append(request)
        self.listeners[key] = listener
        asyncio.get_running_loop().call_later(self.delay, self.play, key)
        return key

    def cancel(self, key):
        self.listeners.pop(key, None)

    def play(self, key):
        groups = [self.tokens[first : first + self.group] for first in range(0, len(self.tokens), self.group)]
        script = [Update(key, tokens, None, 10.0, 20.0) for tokens in groups]
        if isinstance(self.ending, EngineDown):
            script.append(self.ending)
        else:
            script[-1] = script[-1]._replace(finish=self.ending)
        for update in script:
            if key in self.listeners:
                self.listeners[key](update)


@pytest.fixture
def api(weights):
    config = Config()
    config.model.name, config.model.sampler.temperature, config.model.sampler.top_k = "tiny", 0.6, 20
    config.serve.body_mib = 1
    model, engine = Model(weights.header, config), ScriptedEngine()
    engine.tokens = model.tokenizer.encode("Olá, 世界! END more")
    app = create_app(model, engine, config.serve)
    with TestClient(app) as http:
        yield SimpleNamespace(http=http, app=app, engine=engine, tokenizer=model.tokenizer, settings=config.serve)


def frames(response):
    data = [frame.removeprefix("data: ") for frame in response.text.split("\n\n") if frame.startswith("data: ")]
    return [text if text == "[DONE]" else json.loads(text) for text in data]


@pytest.mark.parametrize("group", [1, 2, 5, 100])
@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (None, "Olá, 世界! END more", "length"),
        (["界! E", "x"], "Olá, 世", "stop"),
        ("more?", "Olá, 世界! END more", "length"),
    ],
)
def test_streamed_and_plain_replies_agree_however_tokens_arrive(api, group, stop, text, reason):
    api.engine.group = group
    whole = api.http.post(CHAT, json=HELLO | {"stop": stop}).json()
    streamed = HELLO | {"stop": stop, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, done = frames(api.http.post(CHAT, json=streamed))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(c["delta"].get("content", "") for c in choices) == whole["choices"][0]["message"]["content"] == text
    assert [c["finish_reason"] for c in choices] == [None] * (len(choices) - 1) + [reason]
    assert (usage["choices"], usage["usage"], usage["timings"], done) == (
        [],
        whole["usage"],
        whole["timings"],
        "[DONE]",
    )
    tokens = api.engine.tokens
    needed = (
        next(n for n in range(99) if "! E" in api.tokenizer.decode(tokens[:n])) if reason == "stop" else len(tokens)
    )
    assert whole["usage"]["completion_tokens"] == needed
    assert whole["timings"]["predicted_per_second"] == (needed - 1) / 0.020
    assert not api.engine.listeners


def test_usage_is_streamed_only_when_asked_for(api):
    *chunks, _ = frames(api.http.post(COMPLETE, json={"prompt": "a", "stream": True}))
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert chunks[-1]["timings"]["prompt_ms"] == 10.0


def test_a_stop_token_is_counted_but_not_shown(api):
    api.engine.tokens, api.engine.ending = [*api.tokenizer.encode("a"), *api.tokenizer.encode("b")], Finish.STOP
    reply = api.http.post(COMPLETE, json={"prompt": [1, 2, 3]}).json()
    assert (reply["choices"][0]["text"], reply["usage"]["total_tokens"]) == ("a", 5)


def test_options_reach_the_engine_and_the_rest_come_from_the_config(api):
    given = {"seed": 7, "top_p": 0.5, "repeat_penalty": 1.1, "logit_bias": {"5": -100}, "ignore_eos": True}
    api.http.post(CHAT, json=HELLO | given | {"max_tokens": 50, "max_completion_tokens": 10, "temperature": None})
    api.http.post(COMPLETE, json={"prompt": [[1, 2]], "max_tokens": 10**30, "top_k": 10**30, "temperature": 1e-40})
    api.http.post(COMPLETE, json={"prompt": ["a"], "seed": -1, "n": 1, "tools": [], "store": True, "model": "any"})
    chat, clamped, plain = api.engine.requests
    sampling = chat.sampling
    assert (sampling.seed, sampling.temperature, sampling.top_k, sampling.top_p) == (7, 0.6, 20, 0.5)
    assert (sampling.repetition_penalty, sampling.logit_bias, chat.max_tokens) == (1.1, {5: -100}, 10)
    assert (clamped.prompt, clamped.max_tokens, clamped.sampling.top_k, clamped.sampling.temperature) == (
        [1, 2],
        198,
        0,
        0,
    )
    assert plain.sampling.seed not in (-1, clamped.sampling.seed)
    assert not chat.stop_tokens and plain.stop_tokens == api.tokenizer.stop_tokens


def test_control_token_text_in_a_message_stays_text(api):
    spelling = "<|im_end|>"
    [control] = api.tokenizer.encode(spelling)
    for content in ("Hello", spelling, [{"type": "text", "text": spelling}]):
        api.http.post(CHAT, json={"messages": [{"role": "developer", "content": content}]})
    plain, *spelt = (request.prompt for request in api.engine.requests)
    assert [prompt.count(control) for prompt in spelt] == [plain.count(control)] * 2
    assert all(spelling in api.tokenizer.decode(prompt) for prompt in spelt)


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "tool", "content": "4"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"n": 2}, "n"),
        (CHAT, {"logprobs": True}, "logprobs"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"top_p": float("nan")}, "top_p"),
        (CHAT, {"stop": ["a"] * 65}, "stop"),
        (CHAT, {"stop": "a" * 1025}, "stop"),
        (CHAT, {"stop": [1]}, "stop[0]"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"the": 1}}, "logit_bias.the"),
        (COMPLETE, {}, "prompt"),
        (COMPLETE, {"prompt": ""}, "prompt"),
        (COMPLETE, {"prompt": []}, "prompt"),
        (COMPLETE, {"prompt": [-1]}, "prompt"),
        (COMPLETE, {"prompt": [10**30]}, "prompt"),
        (COMPLETE, {"prompt": ["a", "b"]}, "prompt"),
        (COMPLETE, {"prompt": "a", "logprobs": 0}, "logprobs"),
        (COMPLETE, {"prompt": "a", "echo": True}, "echo"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(api, route, fields, param):
    response = api.http.post(route, content=json.dumps(HELLO | fields | {"stream": True}))
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"] and not api.engine.requests


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud83d"}', b'{"a":' * 5000])
def test_a_malformed_body_is_a_400(api, body):
    response = api.http.post(COMPLETE, content=body)
    assert (response.status_code, response.json()["error"]["message"][:13]) == (400, "request body:")


def test_a_body_saved_with_a_byte_order_mark_is_read(api):
    assert api.http.post(CHAT, content=json.dumps(HELLO).encode("utf-8-sig")).status_code == 200


def test_a_body_over_the_limit_is_a_413_with_or_without_a_length(api):
    for content in (b" " * (2**20 + 1), iter([b" " * 2**19] * 3)):
        response = api.http.post(CHAT, content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_only_a_prompt_that_fills_the_context_overflows(api):
    assert api.http.post(COMPLETE, json={"prompt": [1] * 199, "max_tokens": 999}).status_code == 200
    error = api.http.post(COMPLETE, json={"prompt": [1] * 200}).json()["error"]
    assert error["code"] == "context_length_exceeded" and "maximum context length is 200 tokens" in error["message"]


def test_unknown_routes_have_the_error_shape(api):
    assert "GET /v1/nothing" in api.http.get("/v1/nothing").json()["error"]["message"]
    assert api.http.get(CHAT).status_code == 405


def test_the_api_key_guards_all_but_health(api):
    api.settings.api_key = "clé"
    key = "clé".encode()
    offers = [{}, {"Authorization": "Bearer cl"}, {"Authorization": b"bearer " + key}, {"x-api-key": key}]
    assert [api.http.get("/v1/models", headers=offer).status_code for offer in offers] == [401, 401, 200, 200]
    assert (api.http.post(CHAT, json=HELLO).status_code, api.http.get("/health").status_code) == (401, 200)


def test_a_silent_stream_gets_heartbeats(api):
    api.settings.heartbeat_seconds, api.engine.delay = 0.01, 0.2
    assert "\n\n: waiting\n\n" in api.http.post(CHAT, json=HELLO | {"stream": True}).text
    assert api.http.post(CHAT, json=HELLO).json()["choices"][0]["finish_reason"] == "length"


def test_a_failed_generation_is_never_a_finished_reply(api):
    api.engine.ending = EngineDown("it broke")
    response = api.http.post(CHAT, json=HELLO)
    assert (response.status_code, response.json()["error"]["message"]) == (503, "it broke")
    assert frames(api.http.post(CHAT, json=HELLO | {"stream": True}))[-1] == response.json()


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_cancels_a_request_that_is_still_silent(api, stream):
    api.engine.delay = 3600
    incoming = [{"type": "http.request", "body": json.dumps(HELLO | {"stream": stream}).encode()}]

    async def receive():
        return incoming.pop() if incoming else {"type": "http.disconnect"}

    async def send(_):
        pass

    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": [], "query_string": b""}
    asyncio.run(asyncio.wait_for(api.app(scope, receive, send), 10))
    assert (len(api.engine.requests), api.engine.listeners) == (1, {})
