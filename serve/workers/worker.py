"""A worker's loop, and the calls by which a job talks to the server."""

import io
import os
import pickle
import resource
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from luce.engine.ipc.messages import frames
from luce.engine.scheduling.constraints import CHECKED_STACK_BYTES
from luce.errors import LuceError
from luce.serve.workers.messages import FIRST_STAGE, Done, Job, Log, Query, Stage


class _Connection(io.TextIOBase):
    """The socket to the server. It is also the worker's `sys.stderr`, so that the server writes the log alone."""

    def __init__(self, server: socket.socket) -> None:
        self._server, self._stream = server, server.makefile("rb")
        self._unfinished_line = ""
        self.stages = [FIRST_STAGE]

    def send(self, message: object) -> None:
        for piece in frames(message):
            self._server.sendall(piece)

    def receive(self) -> Any:
        """Raises EOFError once the socket has closed."""
        return pickle.load(self._stream)

    def write(self, text: str) -> int:
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        for line in lines:
            self.send(Log(line))
        return len(text)


_connection: _Connection | None = None  # this is set only in a worker


@contextmanager
def stage(
    activity: str, remedy: str, timeout_key: str | None = None, *, restarts_timeout: bool = False
) -> Iterator[None]:
    """Names the work inside it, for the error of a job that exceeds a limit. Outside a worker it has no effect."""
    if _connection is None:
        yield
        return
    stages = _connection.stages
    stages.append(Stage(activity, remedy, timeout_key, restarts_timeout))
    _connection.send(stages[-1])
    try:
        yield
    finally:
        stages.pop()
    _connection.send(stages[-1])  # after an exception, the server must still blame the stage that raised it


def ask_server(question: object) -> Any:
    """Returns the result of the `answer` function that was given to `WorkerPool.run`."""
    assert _connection, "only a job can ask the server"
    _connection.send(Query(question))
    return _connection.receive()


def run_jobs(server: socket.socket, state: object) -> None:
    """Runs jobs until one runs out of memory or the socket closes, and then raises."""
    global _connection
    _connection = sys.stderr = connection = _Connection(server)
    process = psutil.Process()
    initial_bytes = process.memory_info().vms
    _limit(resource.RLIMIT_CORE, 0)  # a stack overflow in a library is an expected way to fail
    _limit(resource.RLIMIT_STACK, CHECKED_STACK_BYTES)
    connection.send(os.getpid())
    while True:
        value, error = _run(connection.receive(), state, initial_bytes)
        connection.send(Done(value, error, process.memory_info().vms - initial_bytes))


def _run(job: Job, state: object, initial_bytes: int) -> tuple[Any, LuceError | str | None]:
    _limit(resource.RLIMIT_AS, initial_bytes + job.memory_mib * 2**20)
    try:
        return job.function(state), None
    except LuceError as error:
        if isinstance(error.__cause__, MemoryError):
            raise error.__cause__ from None
        return None, error.with_traceback(None)
    except (MemoryError, RecursionError):
        raise
    except Exception:
        return None, traceback.format_exc()


def _limit(kind: int, value: int) -> None:
    hard_limit = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (value if hard_limit == resource.RLIM_INFINITY else min(value, hard_limit), hard_limit))
