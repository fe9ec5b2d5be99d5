"""A request that exceeds a limit gets an error, and costs the other requests nothing."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from luce.models.text.tokenizer import Tokenizer
from luce.serve.http.errors import ContextOverflow
from luce.serve.http.preparation import WorkerModel
from luce.serve.model import Model
from support.overload import (
    RUNAWAY_TEMPLATE,
    RUNAWAYS,
    chained_schema,
    chat_body,
    patterned_schema,
    raw_request,
    slow_schema,
    with_format,
    with_strict_tool,
)
from support.scripted import scripted_config, scripted_server, tokenizer_metadata_for
from support.server import eventually, has_ended, live_matches
from support.tiny import tiny_header

CHAT = "/v1/chat/completions"
SEEDED = settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def limited():
    config = scripted_config()
    config.serve.prepare_workers, config.kv.context = 1, 8192
    with scripted_server(config=config) as server:
        yield server


@pytest.fixture
def server(limited, monkeypatch):
    for key, value in {"prepare_seconds": 0.8, "schema_seconds": 0.3, "prepare_mib": 128}.items():
        monkeypatch.setattr(limited.config.serve, key, value)
    limited.engine.reset()
    limited.use("Qwen3.5-4B")
    yield limited
    limited.use("plain")
    assert limited.post(CHAT, chat_body()).status_code == 200
    eventually(lambda: not limited.service.in_flight)


def header_with(template):
    metadata = tokenizer_metadata_for("plain") | {"tokenizer.chat_template": template}
    return replace(tiny_header("llama"), metadata=metadata)


def use_template(server, template):
    server.service.model = Model(header_with(template), server.config)


def fork_server_of(server):
    return psutil.Process(server.service._workers._fork_server._process.pid)


def spinning_worker(server):
    def find():
        return live_matches(fork_server_of(server).children(), lambda worker: worker.cpu_times().user > 0.3)

    return eventually(find)[0]


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30)


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize("body_with", [with_format, with_strict_tool])
@pytest.mark.parametrize(
    ("schema", "cause"),
    [(chained_schema(3000), "stack"), (slow_schema(), "schema_seconds"), (patterned_schema(1000), "over 256")],
    ids=["deep", "slow", "wide"],
)
def test_a_schema_that_crashes_or_hangs_the_compiler_is_a_400(server, body_with, schema, cause, monkeypatch):
    monkeypatch.setattr(server.config.serve, "prepare_seconds", 10)
    if cause == "stack":
        monkeypatch.setattr(server.config.serve, "schema_seconds", 10)
    server.use("Qwen-Qwen3-0.6B")
    message = refusal(server.post(CHAT, body_with(schema)))
    assert "schema" in message and cause in message


def test_a_schema_far_deeper_than_real_ones_passes(server):
    assert server.post(CHAT, with_format(chained_schema(200))).status_code == 200


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_template_is_named(server, name):
    use_template(server, RUNAWAY_TEMPLATE)
    message = refusal(server.post(CHAT, chat_body(name)))
    assert "chat template" in message and ("prepare_mib" if name == "double" else "prepare_seconds") in message
    assert server.post(CHAT, chat_body()).status_code == 200


def test_a_template_that_hangs_its_compiler_leaves_completions_working(server):
    use_template(server, "{{ 9 ** (9 ** 9) }}")
    assert "chat template" in refusal(server.post(CHAT, chat_body()))
    assert server.post("/v1/completions", {"prompt": "a"}).status_code == 200


def test_a_slow_job_counts_in_the_queue_blocks_nobody_and_stops_with_its_client(server, monkeypatch):
    monkeypatch.setattr(server.config.serve, "prepare_seconds", 600)
    use_template(server, RUNAWAY_TEMPLATE)
    with connect(server) as first, connect(server) as second:
        first.sendall(raw_request(chat_body("loop")))
        second.sendall(raw_request(chat_body("loop")))
        eventually(lambda: server.service.in_flight == 2)
        assert server.post(CHAT, chat_body()).status_code == 200  # although serve.prepare_workers=1
        monkeypatch.setattr(server.config.serve, "max_running", 2)
        monkeypatch.setattr(server.config.serve, "max_waiting", 0)
        assert server.post(CHAT, chat_body()).status_code == 429
        worker = spinning_worker(server)
    eventually(lambda: has_ended(worker) and not server.service.in_flight)
    eventually(lambda: len(fork_server_of(server).children()) <= 1)


def test_killed_workers_and_a_killed_fork_server_are_replaced(server):
    for victims in (lambda: fork_server_of(server).children(), lambda: [fork_server_of(server)]):
        assert server.post(CHAT, chat_body()).status_code == 200
        for victim in victims():
            with suppress(psutil.NoSuchProcess):
                victim.kill()
            eventually(lambda victim=victim: has_ended(victim))
    assert server.post(CHAT, chat_body()).status_code == 200


@pytest.mark.parametrize("megabytes", [1, 4, 15])
def test_a_huge_prompt_overflows_after_one_slice(megabytes, monkeypatch):
    model, lengths, encode = WorkerModel(header_with("plain"), scripted_config()), [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, **kw: lengths.append(len(text)) or encode(self, text, **kw)
    )
    model.context, text = 8192, "Some words. " * 1000
    with pytest.raises(ContextOverflow) as error:
        model.raw_prompt(text * 84 * megabytes)
    assert sum(lengths) <= 2**16
    assert error.value.prompt_tokens == pytest.approx(len(model.tokenizer.encode(text)) * 84 * megabytes, rel=0.01)


def test_huge_prompts_overflow_in_every_form(server):
    bodies = [
        (CHAT, chat_body("Some words. " * 300_000)),
        (CHAT, {"messages": [{"role": "user", "content": "a"}] * 9000}),
        ("/v1/completions", {"prompt": [1] * 500_000}),
    ]
    with ThreadPoolExecutor(3) as pool:
        for response in pool.map(lambda pair: server.post(*pair), bodies):
            assert response.json()["error"]["code"] == "context_length_exceeded"


def test_a_body_that_expands_past_the_memory_limit_is_named(server, monkeypatch):
    monkeypatch.setattr(server.config.serve, "prepare_seconds", 10)
    assert "body" in refusal(server.post(CHAT, chat_body(unknown=[{"a": []}] * 1_000_000)))


def test_the_server_keeps_no_huge_field_for_a_reply(server):
    response = server.post("/v1/responses", {"input": "Hello", "metadata": {"a": "b" * 5 * 2**20}})
    assert response.status_code == 413


def test_bodies_share_a_budget_that_small_ones_pass(server, monkeypatch):
    monkeypatch.setattr(server.config.serve, "body_mib", 2)
    large = chat_body(unknown="a" * 2_000_000)
    with ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(connect(server)).sendall(raw_request(large)[:-1])
        eventually(lambda: server.service._buffered_bytes >= 32_000_000)
        assert [server.post(CHAT, body).status_code for body in (large, chat_body())] == [429, 200]
    eventually(lambda: server.post(CHAT, large).status_code == 200)


@pytest.mark.parametrize("sent", [0, 20, -1], ids=["nothing", "part of the headers", "part of the body"])
def test_a_silent_client_times_out(server, sent, monkeypatch):
    monkeypatch.setattr(server.config.serve, "read_seconds", 0.2)
    with connect(server) as client:
        client.sendall(raw_request(chat_body())[:sent])
        assert client.recv(1) == b""
    monkeypatch.undo()


def test_dripping_headers_time_out_but_a_slow_reply_does_not(server, monkeypatch):
    monkeypatch.setattr(server.config.serve, "read_seconds", 0.5)
    with connect(server) as client, pytest.raises(ConnectionError):
        for byte in b"GET /" + b"a" * 600:
            client.send(bytes([byte]))
            time.sleep(0.05)
    server.engine.delay = 0.8
    assert server.post(CHAT, chat_body()).status_code == 200
    server.engine.delay = 0


def _combined(schemas):
    names, counts = st.sampled_from(["a", "b", "$ref", "", "é\n"]), st.sampled_from([-1, 0, 3, 10**5, 10**30, "1"])
    return st.one_of(
        st.fixed_dictionaries(
            {"properties": st.dictionaries(names, schemas, max_size=3)},
            optional={"required": st.lists(names), "additionalProperties": schemas, "minProperties": counts},
        ),
        st.fixed_dictionaries({"type": st.just("array"), "items": schemas, "minItems": counts}),
        st.dictionaries(
            st.sampled_from(["anyOf", "oneOf", "allOf", "prefixItems", "enum"]), st.lists(schemas, max_size=3)
        ),
        st.dictionaries(st.sampled_from(["not", "propertyNames", "const", "type", "$defs", "properties"]), schemas),
    )


SCHEMAS = st.recursive(
    st.one_of(
        st.sampled_from([True, False, None, 7, "a", [], {"type": "integer", "multipleOf": 1e-300, "maximum": 1e300}]),
        st.sampled_from(["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/$defs/d0", "a"]).map(
            lambda to: {"$ref": to}
        ),
        st.sampled_from(["(", "(a|b)*a(a|b){999}", "((a{999}){999}){999}", "(?=a)"]).map(lambda it: {"pattern": it}),
        st.sampled_from([10**9, -1]).map(lambda length: {"type": "string", "minLength": length}),
    ),
    _combined,
    max_leaves=8,
)


@pytest.mark.parametrize("template", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B", "google-gemma-4-31B-it"])
def test_any_schema_is_served_or_refused(server, template):
    server.use(template)
    statuses = set()

    @SEEDED
    @given(SCHEMAS, SCHEMAS, SCHEMAS, st.sampled_from([0, 3, 50]), st.sampled_from([with_format, with_strict_tool]))
    def check(root, a, b, depth, body_with):
        definitions = chained_schema(depth)["$defs"] | {"a": a, "b": b}
        response = server.post(CHAT, body_with({"type": "object", "properties": {"a": root}, "$defs": definitions}))
        statuses.add(response.status_code)
        assert response.status_code in (200, 400), json.dumps(root)

    check()
    assert statuses == {200, 400}


EXPRESSIONS = st.recursive(
    st.sampled_from(["9", "999999999", "'a'", "[1]", "messages", "ns.x", "missing", "recurse(1)", "cycler.__init__"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(["**", "*", "+", "~", "%", "//"]), inner),
        st.builds("({} | {}({}))".format, inner, st.sampled_from(["center", "join", "batch", "indent"]), inner),
    ),
    max_leaves=4,
)


def test_any_template_renders_or_is_named(server, monkeypatch):
    monkeypatch.setattr(server.config.serve, "prepare_seconds", 0.3)
    statuses = set()

    @SEEDED
    @given(EXPRESSIONS, st.sampled_from([1, 99]))
    def check(expression, repeats):
        preamble = "{% set ns = namespace(x='x') %}{% macro recurse(n) %}{{ recurse(n) }}{% endmacro %}"
        loop = f"{{% for _ in range({repeats}) %}}{{% set ns.x = {expression} %}}{{% endfor %}}"
        use_template(server, preamble + loop + "<|im_start|>{{ ns.x }}")
        response = server.post(CHAT, chat_body())
        statuses.add(response.status_code)
        if response.status_code != 200:
            assert "chat template" in refusal(response) or "maximum context length" in refusal(response)

    check()
    assert statuses == {200, 400}
