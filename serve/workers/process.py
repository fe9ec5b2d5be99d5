"""The server's handles on the fork server and on one worker."""

import asyncio
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import psutil

from luce.engine.ipc.messages import read_framed
from luce.serve.workers.messages import COMMAND, Command

# A process with threads is not safe to fork, and their stacks and arenas would count against a worker's memory.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
# A Rust library aborts at the memory limit. The request's error says so, and a backtrace would only flood the log.
_NO_BACKTRACE = {"RUST_BACKTRACE": "0"}
_SLICE_BYTES = 2**18


class ForkServer:
    def __init__(self) -> None:
        self._socket, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with its_end:
            # -P keeps the working directory off the child's import path.
            # A new session keeps Ctrl-C from the child, and puts it and its workers in one process group.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "luce.serve.workers.fork_server", str(its_end.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[its_end.fileno()],
                start_new_session=True,
                env=os.environ | _ONE_THREAD | _NO_BACKTRACE,
            )
        self._socket.setblocking(False)
        self._numbers = itertools.count()

    @property
    def is_alive(self) -> bool:
        """The fork server never writes, so its socket becomes readable only when it has ended."""
        with suppress(OSError):
            try:
                self._socket.recv(1)
            except BlockingIOError:
                return True
        return False

    def load(self, factory: Callable[[], object]) -> None:
        """The workers that are forked after this call have the factory's result as their state."""
        with os.fdopen(os.memfd_create("luce-worker-state"), "w+b") as file:
            pickle.dump(factory, file, pickle.HIGHEST_PROTOCOL)
            file.seek(0)
            self._send(Command.LOAD, 0, file.fileno())

    def fork(self) -> "Worker":
        number, (own_end, its_end) = next(self._numbers), socket.socketpair()
        with its_end:
            self._send(Command.FORK, number, its_end.fileno())
        return Worker(own_end, lambda: self._send(Command.KILL, number))

    def close(self) -> None:
        """Kills the fork server and every worker."""
        self._socket.close()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _send(self, command: Command, number: int, *descriptors: int) -> None:
        # If the fork server has died, a new worker's socket is closed at once, which reports the failure.
        with suppress(OSError):
            socket.send_fds(self._socket, [COMMAND.pack(command, number)], descriptors)


class Worker:
    """The caller awaits `started` before any other method but `kill`."""

    def __init__(self, connection: socket.socket, kill: Callable[[], None]) -> None:
        self._kill = kill
        self._connection = connection
        self._writer: asyncio.StreamWriter | None = None
        self._process: psutil.Process | None = None
        self._starting = asyncio.create_task(self._start())

    async def started(self) -> bool:
        """Waits for the fork, and returns whether the worker is alive. A cancelled wait leaves the worker usable."""
        await asyncio.shield(self._starting)
        with suppress(psutil.Error):
            return self._process is not None and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    async def send(self, message: object) -> None:
        """A body of many megabytes is never copied whole, which would hold up every stream.

        The pickler hands large bytes to its file as they are, and they are sent in slices.
        """
        pieces: list[bytes] = []
        pickle.dump(message, SimpleNamespace(write=pieces.append), pickle.HIGHEST_PROTOCOL)
        assert self._writer, "the worker has not started"
        with suppress(ConnectionError):  # `receive` reports a worker that has died
            for piece in pieces:
                for start in range(0, len(piece), _SLICE_BYTES):
                    self._writer.write(memoryview(piece)[start : start + _SLICE_BYTES])
                    await self._writer.drain()

    async def receive(self) -> Any:
        """Raises EOFError if the worker has died."""
        return await read_framed(self._reader)

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return sum(self._process.cpu_times()[:2]) if self._process else 0.0
        return 0.0

    def lower_priority(self) -> None:
        if self._process:
            with suppress(psutil.Error):
                self._process.nice(min(self._process.nice() + 10, 19))

    def kill(self) -> None:
        self._starting.cancel()
        if self._writer:
            self._writer.transport.abort()
        else:
            self._starting.add_done_callback(lambda _: self._connection.close())
        self._kill()

    async def _start(self) -> None:
        self._reader, self._writer = await asyncio.open_connection(sock=self._connection)
        with suppress(EOFError, psutil.Error):
            self._process = psutil.Process(await self.receive())
