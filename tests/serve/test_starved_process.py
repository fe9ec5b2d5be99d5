"""The real `luce serve`, when its log cannot be written, its descriptors run out, or its workers are busy."""

import os
import resource
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest

from support.engine import SETTINGS
from support.overload import chat_body, raw_request, slow_schema, with_format
from support.server import FORK_SERVER, LUCE, child_running, eventually, has_ended, live_matches

CHAT = "/v1/chat/completions"


@contextmanager
def served(weights, log, *overrides, descriptors=None):
    """Finds that the server is ready without reading its log."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*LUCE, "serve", f"model={weights.path}", *SETTINGS, "kv.context=1024", f"serve.port={port}", *overrides]
    process = subprocess.Popen(command, stderr=log)

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return http.get("/health").status_code == 200

    try:
        if descriptors:
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (descriptors, descriptors))
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:
            eventually(is_ready, 300)
            yield process, http
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_a_log_that_fills_stalls_or_closes_only_loses_lines(weights):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n" * 4096)
    os.set_blocking(writing, True)
    # The engine logs each miss of the prefix cache.
    with served(weights, writing, "prefix_cache.min_tokens=1") as (process, http):
        os.close(writing)
        assert http.post(CHAT, json=chat_body("While nobody reads")).status_code == 200
        os.read(reading, 2**20)
        assert http.post(CHAT, json=chat_body("While it is read")).status_code == 200
        eventually(lambda: b"POST /v1/chat/completions 200" in os.read(reading, 2**20))
        os.close(reading)
        assert [http.post(CHAT, json=chat_body(text)).status_code for text in ("After", "it closed")] == [200, 200]
        assert "luce_engine_restarts_total 0.0" in http.get("/metrics").text
        process.terminate()
        assert process.wait(30) == 0


def test_a_line_for_a_full_disk_is_lost():
    program = "from luce.progress import *\nwith lossy_stderr(): notice('A line.' * 9999)"
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert subprocess.run([LUCE[0], "-c", program], stderr=full).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_silent_connections_make_room_and_no_busy_worker_outlives_the_server(weights, tmp_path, stop):
    log, overrides = tmp_path / "log", ("serve.read_seconds=600", "serve.schema_seconds=600", "serve.drain_seconds=0")
    with (
        log.open("w") as file,
        served(weights, file, *overrides, descriptors=128) as (process, http),
        ExitStack() as stack,
    ):
        address = ("127.0.0.1", http.base_url.port)
        for _ in range(140):
            stack.enter_context(socket.create_connection(address))
        eventually(
            lambda: httpx.post(f"{http.base_url}{CHAT}", json=chat_body(), timeout=30, trust_env=False).is_success
        )

        stack.enter_context(socket.create_connection(address)).sendall(raw_request(with_format(slow_schema())))
        fork_server = child_running(process, FORK_SERVER)
        eventually(lambda: live_matches(fork_server.children(), lambda worker: worker.cpu_times().user > 0.5))
        descendants = psutil.Process(process.pid).children(recursive=True)
        getattr(process, stop)()
        process.wait(30)
        eventually(lambda: all(map(has_ended, descendants)))
    assert "Traceback" not in log.read_text()
