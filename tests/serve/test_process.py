"""The real `luce serve`, with its engine process, on a tiny model."""

import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from luce.cli.main import main
from luce.conf.schema import Config
from support.engine import SETTINGS
from support.server import LUCE, eventually, has_ended, metrics_of, serving

SHORT = {"prompt": [1, 2, 3], "max_tokens": 8, "seed": 1}


@pytest.fixture(scope="module")
def settings(weights):
    return [f"model={weights.path}", *SETTINGS, "kv.context=131072", "generate.max_tokens=131072"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, settings):
    with serving(
        tmp_path_factory.mktemp("server"), *settings, "serve.max_running=3", "serve.stall_seconds=3"
    ) as server:
        yield server


def complete(server, body):
    return server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["text"]


@contextmanager
def endless_stream(server):
    """Yields, once tokens flow, a function that reads on to the last frame."""
    with server.http.stream(
        "POST", "/v1/completions", json={"prompt": "a", "stream": True, "ignore_eos": True}
    ) as reply:
        frames = (line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: "))
        next(frames)
        yield lambda: json.loads(list(frames)[-1])


def test_concurrent_requests_get_the_text_that_they_get_alone(server):
    bodies = [
        {"prompt": list(range(seed, 50 * seed)), "seed": seed, "max_tokens": 60, "presence_penalty": seed % 2}
        for seed in range(1, 9)
    ]
    alone = [complete(server, body) for body in bodies]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda body: complete(server, body), bodies)) == alone
    assert len(set(alone)) == 8


def test_sigterm_lets_a_reply_finish_and_refuses_new_ones(tmp_path, settings):
    body = {"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": 4000}
    with serving(tmp_path, *settings, "serve.drain_seconds=60") as server:
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            lines = reply.iter_lines()
            next(lines)
            engine = server.engine()
            engine.suspend()
            server.process.terminate()
            eventually(lambda: server.http.get("/health").status_code == 503)
            assert server.http.post("/v1/completions", json=SHORT).status_code == 503
            engine.resume()
            assert [line for line in lines if line][-1] == "data: [DONE]"
        assert server.process.wait(30) == 0 and has_ended(engine)


def test_random_weights_are_declared(server):
    assert server.http.get("/v1/models").json()["data"][0]["synthetic_weights"] is True
    assert "random" in server.log.read_text()


def test_closed_streams_free_their_slots(server):
    for _ in range(7):
        with endless_stream(server):
            pass
    assert complete(server, SHORT)


@pytest.mark.parametrize(
    ("fatal_signal", "reason"), [(signal.SIGKILL, "was killed"), (signal.SIGSTOP, "serve.stall_seconds")]
)
def test_a_dead_or_stuck_engine_fails_its_requests_and_is_restarted(server, fatal_signal, reason):
    before, engine = complete(server, SHORT), server.engine()
    with endless_stream(server) as last_frame:
        engine.send_signal(fatal_signal)
        assert reason in last_frame()["error"]["message"]
    health, refusal = server.http.get("/health"), server.http.post("/v1/completions", json=SHORT)
    assert (health.status_code, refusal.status_code) == (503, 503) and reason in health.json()["reason"]
    eventually(lambda: server.http.get("/health").status_code == 200)
    assert has_ended(engine) and complete(server, SHORT) == before


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_streams_and_both_processes(tmp_path, settings, stop_signal):
    with serving(tmp_path, *settings, "serve.drain_seconds=0.1") as server, endless_stream(server) as last_frame:
        engine = server.engine()
        server.process.send_signal(stop_signal)
        assert "shutting down" in last_frame()["error"]["message"]
        server.process.wait(10)
        assert has_ended(engine) and "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_sigterm_does_not_wait_for_an_engine_that_never_finishes_saving(tmp_path, settings):
    """The suspended engine stands for a huge prefix cache. The default timeouts fit the 10 s of `docker stop`."""
    defaults = Config()
    assert defaults.serve.drain_seconds + defaults.prefix_cache.shutdown_seconds <= 8
    timeouts = ["serve.drain_seconds=0.1", "prefix_cache.shutdown_seconds=0.1", "prefix_cache.unload_seconds=600"]
    with serving(tmp_path, *settings, *timeouts) as server, endless_stream(server):
        (engine := server.engine()).suspend()
        server.process.terminate()
        assert server.process.wait(10) == 0 and has_ended(engine)


@pytest.mark.slow
def test_the_engine_does_not_outlive_a_killed_server(tmp_path, settings):
    with serving(tmp_path, *settings) as server, endless_stream(server):
        engine = server.engine()
        server.process.kill()
        assert eventually(lambda: has_ended(engine))


def test_an_error_while_the_engine_loads_is_one_line(settings):
    ended = subprocess.run([*LUCE, "serve", *settings, "serve.port=0", "kv.context=99999999999"], capture_output=True)
    *_, line = ended.stderr.decode().splitlines()
    assert ended.returncode == 1 and b"Traceback" not in ended.stderr
    assert line.startswith("luce: a context of 99999999999 tokens needs") and "set kv.context=" in line


def test_a_busy_port_is_found_before_the_model_is_looked_for(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", f"serve.port={port}", f"model={tmp_path / 'absent.gguf'}", "hardware=cpu"]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith(f"luce: port {port} on 127.0.0.1 is busy;")


def test_a_malformed_host_is_one_line(capsys, settings):
    assert main(["serve", *settings, "serve.host=a..b"]) == 1
    assert "serve.host='a..b' is not an address" in capsys.readouterr().err


def test_an_engine_that_cannot_restart_says_why_and_tries_again(server, weights):
    away = weights.path.rename(weights.path.with_suffix(".away"))
    try:
        server.engine().kill()
        eventually(lambda: "there is no file" in server.http.get("/health").json().get("reason", ""))
    finally:
        away.rename(weights.path)
    eventually(lambda: server.http.get("/health").status_code == 200)
    assert complete(server, SHORT)


def test_a_reply_whose_reasoning_is_closed_keeps_its_slot(tmp_path, settings):
    (template := tmp_path / "thinks.jinja").write_text("{# </think> #}{{ messages[-1].content }}<think>\n")
    thinking = {"messages": [{"role": "user", "content": "Hello"}], "thinking": {"budget_tokens": 300}}
    thinking |= {"max_tokens": 900, "ignore_eos": True, "stream": True, "seed": 1}
    with (
        serving(tmp_path, *settings, "serve.max_running=1", f"model.chat_template={template}") as server,
        ExitStack() as streams,
    ):
        server.http.get("/props")
        server.engine().suspend()  # until both requests are in its queue
        first = streams.enter_context(server.http.stream("POST", "/v1/chat/completions", json=thinking))
        endless = {"prompt": "a", "stream": True, "ignore_eos": True}
        streams.enter_context(server.http.stream("POST", "/v1/completions", json=endless))
        server.engine().resume()
        assert b'"reasoning_cut":true' in first.read()
        assert metrics_of(server)["luce_generated_tokens_total"] < 20_000
