"""Runs `luce serve` as a child process on a free loopback port, for the benchmarks that go through HTTP."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import IO

import httpx

from luce.errors import LuceError
from luce.heap import freeze_heap
from luce.progress import notice
from luce.serve.chat.conversation import Json

# These follow the user's settings, and so win. The disk cache is off so that no run hits an earlier run's prefixes.
_SETTINGS = ("serve.host=127.0.0.1", "serve.port=0", "serve.api_key=null", "prefix_cache.disk_gb=0")
_ANNOUNCEMENT = re.compile(r"(http://127\.0\.0\.1:\d+)/v1")
_SHUTDOWN_SECONDS = 30


@dataclass(frozen=True)
class TimedCompletion:
    # The client's `perf_counter` when it sent the request, and when the first and the last frame arrived.
    sent_at: float
    first_frame_at: float
    last_frame_at: float
    # The `timings` object of the server's last frame.
    timings: Json


class LocalServer:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http
        self.props: Json = self.get("/props")

    def get(self, path: str) -> Json:
        return _json_of(self._http.get(path))

    def post(self, path: str, body: Json) -> Json:
        return _json_of(self._http.post(path, json=body))

    def complete(self, prompt: str | list[int], reply_tokens: int) -> TimedCompletion:
        """Streams a greedy completion of exactly `reply_tokens` tokens."""
        sent_at = perf_counter()
        with self._streaming({"prompt": prompt, "max_tokens": reply_tokens}) as response:
            # Frames are parsed only at the end, so that the client's work is not timed.
            chunks = [(perf_counter(), chunk) for chunk in response.iter_bytes()]
        lines = b"".join(chunk for _, chunk in chunks).split(b"\n")
        last = json.loads([line for line in lines if line.startswith(b"data: {")][-1].removeprefix(b"data: "))
        if "error" in last:
            raise LuceError(f"a timed request failed: {last['error']['message']}")
        arrivals = [at for at, chunk in chunks if b"data: " in chunk]  # the other chunks are heartbeats
        if last["timings"]["predicted_n"] != reply_tokens:
            raise LuceError(f"the context has no room for a reply of {reply_tokens} tokens; raise kv.context")
        return TimedCompletion(sent_at, arrivals[0], arrivals[-1], last["timings"])

    def frame_times(self, prompt: list[int], logit_bias: dict[int, int]) -> Generator[float, None, None]:
        """Yields the client's `perf_counter` whenever tokens arrive, until it is closed or the context is full."""
        body = {"prompt": prompt, "max_tokens": self.props["context_length"], "logit_bias": logit_bias}
        with self._streaming(body) as response:
            yield from (perf_counter() for chunk in response.iter_bytes() if b"data: " in chunk)

    @contextmanager
    def _streaming(self, body: Json) -> Iterator[httpx.Response]:
        body = body | {"temperature": 0, "ignore_eos": True, "stream": True}
        with self._http.stream("POST", "/v1/completions", json=body) as response:
            if not response.is_success:
                response.read()
                raise LuceError(f"the server refused a timed request: {response.json()['error']['message']}")
            yield response


@contextmanager
def local_server(overrides: Sequence[str]) -> Iterator[LocalServer]:
    command = [sys.executable, "-P", "-m", "luce.cli", "serve", *overrides, *_SETTINGS]
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace"
    )
    assert process.stderr
    try:
        url = _wait_for_url(process.stderr)
        # A server whose log nobody reads would block once the pipe is full.
        threading.Thread(target=process.stderr.read, daemon=True).start()
        # There is no timeout, because the server restarts an engine that stalls, and that fails the request.
        with httpx.Client(base_url=url, timeout=None, trust_env=False) as http:
            freeze_heap()  # the client's own pauses would count as the server's
            yield LocalServer(http)
    except httpx.HTTPError as error:
        raise LuceError(f"the benchmark's server stopped answering ({error}); try `luce serve` by itself") from error
    finally:
        process.terminate()
        try:
            process.wait(_SHUTDOWN_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _json_of(response: httpx.Response) -> Json:
    reply: Json = response.json()
    if "error" in reply:
        raise LuceError(f"the server refused a request: {reply['error']['message']}")
    return reply


def _wait_for_url(log: IO[str]) -> str:
    """Passes the server's start-up messages on to the user, until one announces its URL."""
    for line in log:
        if announced := _ANNOUNCEMENT.search(line):
            return announced[1]
        notice(line.rstrip())
    raise LuceError("the benchmark's server did not start; the lines above say why")
