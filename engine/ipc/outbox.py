"""Sends messages to the engine in order, without ever holding up the event loop for a large one."""

import asyncio
from collections import deque
from contextlib import suppress

from luce.engine.ipc.messages import frames

_SLICE_BYTES = 2**18


class Outbox:
    """A message with large arrays goes out in slices, and any later message queues behind it."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._backlog: deque[bytes | memoryview] = deque()
        self._sending: asyncio.Task[None] | None = None

    def send(self, message: object) -> None:
        """Does nothing once the socket has closed."""
        if self._writer.is_closing():
            return
        pieces = frames(message)
        if len(pieces) == 1 and not self._sending:
            self._writer.write(pieces[0])
            return
        self._backlog += pieces
        self._sending = self._sending or asyncio.create_task(self._send_backlog())

    async def _send_backlog(self) -> None:
        with suppress(ConnectionError):  # the reader reports an engine that has ended
            while self._backlog and not self._writer.is_closing():
                piece = memoryview(self._backlog.popleft())
                if len(piece) > _SLICE_BYTES:
                    self._backlog.appendleft(piece[_SLICE_BYTES:])
                self._writer.write(piece[:_SLICE_BYTES])
                await self._writer.drain()
        self._backlog.clear()
        self._sending = None
