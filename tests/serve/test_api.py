"""The behaviour that all dialects share. A scripted engine gives exact control of the tokens and their timing."""

import json
import socket

import pytest

from luce.engine.ipc.process import EngineDown
from luce.serve.output.generation import Generation
from support.chat_formats import xml_call
from support.dialects import CHAT, HELLO, MESSAGES, RESPONSES, TOOLS, Said, frames
from support.scripted import END_OF_TURN
from support.server import eventually

COMPLETE = "/v1/completions"
GREETING = "Olá, 世界! END more"


@pytest.mark.parametrize("group", [1, 2, 5, 1000])
def test_streaming_and_non_streaming_replies_agree_however_tokens_arrive(api, dialect, stream, group):
    thought = "Hm, é\u2028.\n</think>"
    calls = [xml_call("grep", text="  a\tb ", limit=5), xml_call("date")]
    text = f"{thought}\n\n{GREETING}\n\n{calls[0]}\n{calls[1]}"
    api.engine.says(text)
    api.engine.group = group
    said = dialect.ask(api, stream=stream, tools=TOOLS)
    assert said == Said(
        GREETING, "Hm, é\u2028.", [("grep", {"text": "  a\tb ", "limit": 5}), ("date", {})], "tool_calls"
    )
    assert (said.tokens - 1, said.reasoning_tokens) == tuple(len(api.tokenizer.encode(t)) for t in (text, thought))
    assert not api.engine.listeners


@pytest.mark.parametrize("group", [1, 3, 100])
@pytest.mark.parametrize(("dialect", "field"), [(CHAT, "stop"), (MESSAGES, "stop_sequences")])
def test_a_stop_string_ends_the_text_and_frees_the_engine(api, dialect, field, stream, group):
    api.engine.says(GREETING)
    api.engine.group = group
    said = dialect.ask(api, stream=stream, **{field: ["界! E", "x"]})
    assert (said, said.tokens) == (Said("Olá, 世"), len(api.tokenizer.encode("Olá, 世界! E")))
    assert not api.engine.listeners and dialect.ask(api, stream=stream, **{field: ["more?"]}) == Said(GREETING)


def test_max_tokens_ends_a_reply(api, dialect, stream):
    api.engine.says("0123456789" * 40)
    said = dialect.ask(api, stream=stream, token_limit=10)
    assert (said, said.tokens) == (Said("0123456789", finish_reason="length"), 10)


def test_a_completion_has_no_template_and_no_parser(api):
    text = f"<think>a</think>{xml_call('date')}"
    api.engine.says(text)
    reply = api.post(COMPLETE, {"prompt": [1, 2, 3]}).json()
    *chunks, _ = frames(api.post(COMPLETE, {"prompt": "a<|im_end|>", "stream": True}))
    assert reply["choices"][0]["text"] == "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
    assert [request.prompt for request in api.engine.requests] == [[1, 2, 3], [ord("a"), END_OF_TURN]]
    assert not any("usage" in chunk for chunk in chunks) and chunks[-1]["timings"]["prompt_ms"] == 10.0
    sampled = len(api.tokenizer.encode(text)) + 1
    assert (reply["usage"]["total_tokens"], reply["timings"]["predicted_per_second"]) == (
        3 + sampled,
        (sampled - 1) / 0.02,
    )


def test_options_reach_the_engine_and_the_rest_come_from_the_config(api):
    given = {"seed": 7, "top_p": 0.5, "repeat_penalty": 1.1, "logit_bias": {"5": -100}, "ignore_eos": True}
    CHAT.ask(api, **given, max_tokens=50, max_completion_tokens=10, temperature=None)
    api.post(COMPLETE, {"prompt": [[1, 2]], "max_tokens": 10**30, "top_k": 10**30, "temperature": 1e-40})
    api.post(COMPLETE, {"prompt": ["a"], "seed": -1, "n": 1, "tools": [], "store": True, "model": "any"})
    chat, clamped, plain = api.engine.requests
    sampling = chat.sampling
    assert (sampling.seed, sampling.temperature, sampling.top_k, sampling.top_p) == (7, 0.6, 20, 0.5)
    assert (sampling.repetition_penalty, sampling.logit_bias, chat.max_tokens) == (1.1, {5: -100}, 10)
    assert (clamped.prompt, clamped.max_tokens) == ([1, 2], api.config.kv.context - 2)
    assert (clamped.sampling.top_k, clamped.sampling.temperature, plain.max_tokens) == (0, 0, 32768)
    assert plain.sampling.seed not in (-1, clamped.sampling.seed)
    assert not chat.stop_tokens and plain.stop_tokens == api.tokenizer.stop_tokens


def test_unknown_fields_headers_and_queries_are_ignored(api, dialect):
    extras = {"model": "any", "metadata": {"a": 1}, "context_management": {}, "store": True, "service_tier": "auto"}
    response = api.post(f"{dialect.route}?beta=true", dialect.body(**extras), headers={"anthropic-beta": "new"})
    assert dialect.read(response.json()) == Said("Hello.")


def test_only_a_prompt_that_fills_the_context_overflows(api, dialect, stream, monkeypatch):
    size = api.post("/v1/messages/count_tokens", {"messages": HELLO}).json()["input_tokens"]
    monkeypatch.setattr(api.config.kv, "context", size + 1)
    assert dialect.ask(api, stream=stream, token_limit=65535) == Said("H", finish_reason="length")
    monkeypatch.setattr(api.config.kv, "context", size)
    response = api.post(dialect.route, dialect.body(stream=stream))
    error = response.json()["error"]
    assert response.status_code == 400
    if dialect is MESSAGES:
        assert error["message"] == f"prompt is too long: {size} tokens > {size - 1} maximum"
    else:
        assert error["code"] == "context_length_exceeded" and f"context length is {size} tokens" in error["message"]


@pytest.mark.parametrize(
    ("dialect", "beat"),
    [(CHAT, ": waiting\n\n"), (MESSAGES, "event: ping\n"), (RESPONSES, "event: response.in_progress\n")],
)
@pytest.mark.parametrize("silence", ["queued", "holding a call back"])
def test_a_silent_stream_gets_heartbeats_that_its_clients_count(api, dialect, beat, silence, monkeypatch):
    monkeypatch.setattr(api.config.serve, "heartbeat_seconds", 0.01)
    api.engine.says(xml_call("date").removeprefix("<tool_call>\n") + "\n" * 60)
    api.engine.delay, api.engine.pause = (0.15, 0) if silence == "queued" else (0, 0.002)
    body = dialect.body(stream=True, stream_options={"include_usage": True}, tools=TOOLS, reasoning_effort="none")
    response = api.post(dialect.route, body)
    assert response.text.count(beat) >= 2 and dialect.read(dialect.fold(frames(response))).calls == [("date", {})]


def test_a_failed_generation_is_never_a_finished_reply(api, dialect):
    api.engine.failure = EngineDown("it broke")
    response = api.post(dialect.route, dialect.body())
    assert (response.status_code, response.json()["error"]["message"]) == (503, "it broke")
    last = frames(api.post(dialect.route, dialect.body(stream=True)))[-1]
    if dialect is RESPONSES:
        error = {"code": "server_error", "message": "it broke"}
        assert (last["type"], last["response"]["error"]) == ("response.failed", error)
    else:
        assert last == response.json()


def test_an_exception_in_one_reply_is_a_500_that_frees_it(api, monkeypatch, capsys):
    monkeypatch.setattr(Generation, "feed", lambda *_: 1 / 0)
    assert api.post(CHAT.route, CHAT.body()).status_code == 500
    assert not api.engine.listeners and "ZeroDivisionError" in capsys.readouterr().err


def test_a_closed_connection_cancels_a_request_that_is_still_silent(api, dialect, stream):
    api.engine.delay = 3600
    body = json.dumps(dialect.body(stream=stream))
    with socket.create_connection(("127.0.0.1", api.http.base_url.port)) as client:
        client.sendall(f"POST {dialect.route} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: api.engine.listeners)
    eventually(lambda: not api.engine.listeners and not api.service.in_flight)
