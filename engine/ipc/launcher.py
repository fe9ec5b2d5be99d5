"""Starts engine processes. It can keep one on standby, so that a load does not wait for Python's imports."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from luce.engine.ipc.messages import Preload, framed

# Start-up has fetched every file. A request can start an engine, and must never start a download.
_OFFLINE = {"HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Child:
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def kill(self) -> None:
        """Only after the exit is the device's memory free for the next process, so a cancellation waits for it too."""
        self.writer.close()
        with suppress(ProcessLookupError):
            self.process.kill()
        try:
            await self.process.wait()
        except asyncio.CancelledError:
            await self.kill()
            raise


class Launcher:
    """A standby process calls `preload`, which must be a module's function. It opens no device, and suits any model."""

    def __init__(self, preload: Callable[[], object] | None = None) -> None:
        self._preload = preload
        self._standby: asyncio.Task[Child] | None = None

    def keep_standby(self) -> None:
        self._standby = self._standby or asyncio.create_task(self._spawn())

    async def launch(self) -> Child:
        standby = await self._take_standby()
        if standby and standby.process.returncode is None:
            return standby
        if standby:
            await standby.kill()
        return await self._spawn()

    async def close(self) -> None:
        if standby := await self._take_standby():
            await standby.kill()

    async def _take_standby(self) -> Child | None:
        standby, self._standby = self._standby, None
        with suppress(OSError):  # `launch` tries again, and reports the error
            return await standby if standby else None
        return None

    async def _spawn(self) -> Child:
        server_end, engine_end = socket.socketpair()
        with engine_end:
            reader, writer = await asyncio.open_connection(sock=server_end)
            try:
                # -P keeps the working directory off the child's import path.
                # A new session keeps Ctrl-C from the child, so that the server handles it.
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "luce.engine.ipc.worker", str(engine_end.fileno())),
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=[engine_end.fileno()],
                    start_new_session=True,
                    env=os.environ | _OFFLINE,
                )
            except BaseException:
                writer.close()
                raise
        if self._preload:
            writer.write(framed(Preload(self._preload)))
        return Child(process, reader, writer)
