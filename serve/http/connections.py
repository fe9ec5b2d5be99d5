"""Accepts connections, and bounds their number and how long they may be silent. uvicorn bounds neither."""

import asyncio
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from luce.conf.schema.serve import ServeConfig
from luce.progress import notice_once

# The engine, the workers and the server's own files need descriptors too. Connections may take this share.
_SHARE_OF_DESCRIPTORS = 0.625
_WANTED_DESCRIPTORS = 8192
_BACKLOG = 2048
# A client that has been silent for less than this may still be sending, so it is not closed to make room.
_GRACE_SECONDS = 0.5
_RETRY_SECONDS = 0.05


class Connections:
    """When the descriptors run short, the connection that has been silent for longest makes room for a new one."""

    def __init__(self, settings: ServeConfig) -> None:
        self.settings = settings
        self.open: set[Connection] = set()
        # When each connection that waits for its client was last heard from, in ascending order.
        self.silent_since: dict[Connection, float] = {}

    async def accept(self, listener: socket.socket, new_connection: Callable[[], "Connection"]) -> None:
        """Runs until it is cancelled. asyncio's own accept loop would take every descriptor that the process has."""
        loop = asyncio.get_running_loop()
        _raise_descriptor_limit()
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        while True:
            await self._make_room(loop)
            try:
                client, _ = await loop.sock_accept(listener)
                await loop.connect_accepted_socket(new_connection, client)
            except OSError as error:
                notice_once(f"A connection could not be accepted: {error}")
                await asyncio.sleep(_RETRY_SECONDS)

    async def _make_room(self, loop: asyncio.AbstractEventLoop) -> None:
        while len(self.open) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] * _SHARE_OF_DESCRIPTORS:
            oldest = next(iter(self.silent_since), None)
            if oldest and loop.time() - self.silent_since[oldest] >= _GRACE_SECONDS:
                oldest.transport.abort()
                await asyncio.sleep(0)  # the transport closes its socket in a callback
            else:
                await asyncio.sleep(_RETRY_SECONDS)


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1 protocol, with the timeout of `serve.read_seconds`."""

    def __init__(self, owner: Connections, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._owner = owner
        self._read_timeout: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._owner.open.add(self)
        self._restart_timeout()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        is_in_headers = self.conn.their_state is h11.IDLE and self._read_timeout
        if not is_in_headers:  # the headers have one deadline, however slowly they arrive
            self._restart_timeout()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.transport.is_closing():
            return
        if self.conn.their_state is h11.IDLE:  # uvicorn's keep-alive timeout applies until the next byte
            self._stop_timeout()
            self._owner.silent_since[self] = self.loop.time()
        else:
            self._restart_timeout()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timeout()
        self._owner.open.discard(self)
        super().connection_lost(exc)

    def _restart_timeout(self) -> None:
        self._stop_timeout()
        if self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
            self._owner.silent_since[self] = self.loop.time()
            self._read_timeout = self.loop.call_later(self._owner.settings.read_seconds, self.transport.close)

    def _stop_timeout(self) -> None:
        self._owner.silent_since.pop(self, None)
        if self._read_timeout:
            self._read_timeout.cancel()
            self._read_timeout = None


def _raise_descriptor_limit() -> None:
    """The soft limit is 1,024 on most systems, and the hard limit is far higher."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(hard, _WANTED_DESCRIPTORS)):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
