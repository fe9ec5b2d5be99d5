"""Bounds the connections that wait for their client, in time and in number. uvicorn bounds neither."""

import asyncio
import errno
import resource
from contextlib import suppress
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from luce.conf.schema.serve import ServeConfig
from luce.progress import notice_once

# The engine, the workers and the server's own files need descriptors too. Connections may take this share.
_SHARE_OF_DESCRIPTORS = 0.625
_WANTED_DESCRIPTORS = 8192
# A client that has just connected may not have been read yet, so its connection is not closed to make room.
_GRACE_SECONDS = 0.5


class Connections:
    """Past the limit on descriptors, the connection that has been silent for longest is closed, as nginx does."""

    def __init__(self, settings: ServeConfig) -> None:
        self._settings = settings
        self._capacity = int(_raise_descriptor_limit() * _SHARE_OF_DESCRIPTORS)
        # When each connection that waits for its client was last heard from, in ascending order.
        self._silent_since: dict[H11Protocol, float] = {}
        self._timeouts: dict[H11Protocol, asyncio.TimerHandle] = {}
        connections = self

        class Protocol(H11Protocol):
            def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
                super().connection_made(transport)
                connections._on_open(self)

            def data_received(self, data: bytes) -> None:
                super().data_received(data)
                connections._on_data(self)

            def on_response_complete(self) -> None:
                super().on_response_complete()
                connections._on_response(self)

            def connection_lost(self, exc: Exception | None) -> None:
                connections._forget(self)
                super().connection_lost(exc)

        self.protocol_class = Protocol

    def handle_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """asyncio tries a failed `accept` again after a second, but logs a traceback for every try."""
        error = context.get("exception")
        if "socket" in context and isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            notice_once("The server ran out of file descriptors, so new connections had to wait. Raise `ulimit -n`.")
        elif "_start_serving" not in context["message"]:  # such a retry fails if the server has stopped meanwhile
            loop.default_exception_handler(context)

    def _on_open(self, connection: H11Protocol) -> None:
        self._await_client(connection)
        if len(connection.connections) > self._capacity:
            connection.loop.call_later(_GRACE_SECONDS, self._make_room, connection)

    def _on_data(self, connection: H11Protocol) -> None:
        state = connection.conn.their_state
        if state is h11.IDLE and connection in self._timeouts:
            return  # the headers have one deadline, however slowly they arrive
        self._forget(connection)
        if state in (h11.IDLE, h11.SEND_BODY):
            self._await_client(connection)

    def _on_response(self, connection: H11Protocol) -> None:
        if connection.conn.their_state is h11.IDLE:  # uvicorn's keep-alive timeout applies
            self._forget(connection)
            self._silent_since[connection] = connection.loop.time()
        else:
            self._on_data(connection)

    def _await_client(self, connection: H11Protocol) -> None:
        self._silent_since[connection] = connection.loop.time()
        self._timeouts[connection] = connection.loop.call_later(self._settings.read_seconds, self._close, connection)

    def _make_room(self, newcomer: H11Protocol) -> None:
        if len(newcomer.connections) > self._capacity and self._silent_since:
            oldest, since = next(iter(self._silent_since.items()))
            if newcomer.loop.time() - since >= _GRACE_SECONDS / 2:
                self._close(oldest)

    def _close(self, connection: H11Protocol) -> None:
        self._forget(connection)
        connection.connections.discard(connection)
        connection.transport.close()

    def _forget(self, connection: H11Protocol) -> None:
        self._silent_since.pop(connection, None)
        if timeout := self._timeouts.pop(connection, None):
            timeout.cancel()


def _raise_descriptor_limit() -> int:
    """Raises the soft limit, which is 1,024 on most systems, towards the hard limit. Returns the soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(hard, _WANTED_DESCRIPTORS)):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
