"""Measures what the server's limits achieve and what they cost. Run `python -m support.measure_limits` in tests/.

`overload` sends each input that exceeds a limit, alone and then all at once, while another client streams.
`preparation` times an agent's request through a server whose engine answers at once.
"""

import json
import resource
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import psutil

from luce.models.gguf.file import ModelFile
from luce.serve.model import Model
from support import overload as inputs
from support.oracles import smollm2_gguf
from support.scripted import scripted_server, template
from support.server import eventually, serving

PROSE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
SETTLE_SECONDS = 11  # spare workers end after 10


def cases():
    """Each case is a list of clients: the bytes that a client sends, and after how long it hangs up, if it does."""

    def clients(body, count=1, hangs_up=None):
        return [(inputs.raw_request(body), hangs_up)] * count

    return {
        "nothing": [(b"", 5)],
        "the first valid schema": clients(inputs.with_format(inputs.chained_schema(200))),
        "$defs 1,000 deep": clients(inputs.with_format(inputs.chained_schema(1000))),
        "6 x 1,000 patternProperties": clients(inputs.with_format(inputs.patterned_schema(1000)), 6),
        "6 slow schemas": clients(inputs.with_format(inputs.slow_schema()), 6),
        "the same, hanging up": clients(inputs.with_format(inputs.slow_schema()), 6, 2),
        "12 x 4 MB prompts": clients(inputs.chat_body((PROSE * 400)[:4_000_000]), 12),
        "an 11 MB unknown field": clients(inputs.chat_body(unknown=[{"a": 1}] * 1_100_000)),
        "400,000 messages": clients({"messages": [{"role": "user", "content": "a"}] * 400_000}),
        "3 runaway templates": [each for name in inputs.RUNAWAYS for each in clients(inputs.chat_body(name))],
        "140 silent connections": [(b"", 5)] * 140,
    }


def status_of(port, data, hangs_up):
    with socket.create_connection(("127.0.0.1", port), timeout=120) as client, suppress(ConnectionError):
        client.sendall(data)
        if hangs_up:
            time.sleep(hangs_up)
            return "left"
        return client.recv(12)[9:].decode()
    return "closed"


def mebibytes(server):
    """The engine is left out, because the stream's KV cache grows."""
    fork_server, total = server.fork_server(), 0
    for process in (psutil.Process(server.process.pid), fork_server, *fork_server.children()):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total >> 20


@contextmanager
def streaming(server, pool):
    """Yields the times at which another client's tokens arrive."""
    body = {"prompt": "Once upon a time", "stream": True, "ignore_eos": True, "max_tokens": 8000}
    times, is_over = [], threading.Event()

    def read():
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            for line in reply.iter_lines():
                if '"text"' in line:
                    times.append(time.monotonic())
                if is_over.is_set():
                    return
        raise AssertionError("the stream ended before the measurement did")

    reading = pool.submit(read)
    eventually(lambda: times)
    yield times
    is_over.set()
    reading.result()


def measure(server, pool, clients):
    port, before = server.http.base_url.port, mebibytes(server)
    with streaming(server, pool) as times:
        started = time.monotonic()
        statuses = [pool.submit(status_of, port, *client) for client in clients]
        time.sleep(0.5)
        asked = time.monotonic()
        status = status_of(port, inputs.raw_request(inputs.chat_body()), None)
        newcomer = f"a new request got {status} in {time.monotonic() - asked:.1f} s"
        outcome = f"{dict(Counter(each.result() for each in statuses))} in {time.monotonic() - started:.1f} s"
    pause = max(later - earlier for earlier, later in pairwise(times))
    time.sleep(SETTLE_SECONDS)
    return f"{outcome}; longest pause {pause:.2f} s; {newcomer}; {before} -> {mebibytes(server)} MiB"


def overload():
    every = cases()
    every["all at once"] = [client for clients in every.values() for client in clients]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "runaway.jinja").write_text(inputs.RUNAWAY_TEMPLATE)
        settings = [f"model={smollm2_gguf(layout='Q8_0')}", f"model.chat_template={folder / 'runaway.jinja'}"]
        server = stack.enter_context(serving(folder, *settings, "hardware=cpu", "hardware.compute_units=1"))
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (128, 128))
        pool, port = stack.enter_context(ThreadPoolExecutor(400)), server.http.base_url.port
        server.http.get("/props")  # this waits for the first worker
        for name, clients in every.items():
            print(f"{name}: {measure(server, pool, clients)}")
        for client in every["all at once"]:
            pool.submit(status_of, port, *client)
        time.sleep(2)
        started = time.monotonic()
        server.process.terminate()
        print(f"SIGTERM: status {server.process.wait()} after {time.monotonic() - started:.1f} s")
        print("Tracebacks in the log:", server.log.read_text().count("Traceback"))


def agent_body():
    def tool(number):
        properties = {f"p{index}": {"type": "string", "description": PROSE[index:][:100]} for index in range(5)}
        function = {"name": f"tool_{number}", "description": PROSE[number:][:500]}
        return {"type": "function", "function": function | {"parameters": {"type": "object", "properties": properties}}}

    messages = [{"role": "system", "content": PROSE}, {"role": "user", "content": "Mend the build."}]
    for turn in range(20):
        call = {"id": str(turn), "function": {"name": "tool_0", "arguments": '{"p0": "a"}'}}
        messages += [{"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": str(turn), "content": PROSE[400 * turn :][:2300]}]
    return json.dumps({"messages": messages, "tools": [tool(number) for number in range(30)], "max_tokens": 1})


def preparation():
    header, body, seconds = ModelFile(smollm2_gguf(layout="Q8_0")).header, agent_body(), []
    header = replace(header, metadata={**header.metadata, "tokenizer.chat_template": template("Qwen3.5-4B")})
    with scripted_server() as server:
        server.service.model = Model(header, server.config)
        server.engine.says([1])
        for _ in range(60):
            started = time.perf_counter()
            server.http.post("/v1/chat/completions", content=body).raise_for_status()
            seconds.append(time.perf_counter() - started)
    print(f"{len(body)} bytes: median {1e3 * statistics.median(seconds):.1f} ms, min {1e3 * min(seconds):.1f} ms")


if __name__ == "__main__":
    for measurement in sys.argv[1:] or ("overload", "preparation"):
        {"overload": overload, "preparation": preparation}[measurement]()
