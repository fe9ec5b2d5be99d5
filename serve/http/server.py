"""Starts the HTTP server and its models' engine processes, and shuts them down."""

import asyncio
import errno
import ipaddress
import signal
import socket
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FrameType

import uvicorn

from luce.conf.schema.serve import ServeConfig
from luce.engine.prefixes.files import prefixes_folder
from luce.errors import LuceError
from luce.heap import freeze_heap
from luce.progress import notice
from luce.serve.chat.replay import ReplayCache
from luce.serve.clients import discovery
from luce.serve.http.app import create_app
from luce.serve.http.connections import Connection, Connections
from luce.serve.pool.announcer import Announcer
from luce.serve.pool.pool import ModelPool

_SHUTDOWN_SECONDS = 2  # this gives clients time to read their last frame
# This exceeds the time that clients keep an idle connection. Otherwise a request could race with the server's close.
_KEEP_ALIVE_SECONDS = 120
_UNREAD_SECONDS = 600


def listen(settings: ServeConfig) -> socket.socket:
    """Binds the port early, so that a busy port is reported before any slow work."""
    host, port = settings.host, settings.port
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            raise LuceError(f"port {port} on {host} is busy; stop what uses it, or set serve.port") from error
        if code == errno.EACCES:
            raise LuceError(f"this user may not listen on port {port}; set serve.port to 1024 or more") from error
        raise LuceError(f"serve.host={host!r} is not an address of this machine; try 127.0.0.1") from error
    # Connections inherit TCP_NODELAY. asyncio does not set it on this socket, so tokens would wait for ACKs.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Connections inherit this too. The kernel drops a client that has stopped reading, or has vanished.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
    if not settings.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        notice(f"Anyone who can reach {host} can use this server; set serve.api_key to require a key.")
    return listener


def serve(listener: socket.socket, pool: ModelPool) -> None:
    """Returns on SIGTERM or Ctrl-C. Raises LuceError if no model can be loaded at start-up."""

    async def run() -> None:
        pool.on_change = Announcer(pool, *listener.getsockname()[:2]).announce
        pool.start()
        server = Server(pool)
        freeze_heap()
        await server.serve([listener])
        if pool.has_failed:
            raise LuceError(pool.default.error)

    with ExitStack() as on_exit:
        for served in pool.models:
            if served.identity and served.config.prefix_cache.disk_gb:
                replays, path = served.service.model.replays, prefixes_folder() / f"{served.identity}.npz"
                replays.load(path)
                on_exit.callback(_save_replays, replays, path)
        asyncio.run(run())


def _save_replays(replays: ReplayCache, path: Path) -> None:
    if replays.size:
        replays.save(path)


class Server(uvicorn.Server):
    """SIGTERM drains the requests in flight for up to `serve.drain_seconds`. Ctrl-C or a second signal does not."""

    def __init__(self, pool: ModelPool) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(pool),
                log_level="warning",
                lifespan="off",
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            )
        )
        self._pool = pool
        self._drain_deadline = 0.0
        self._accepting: list[asyncio.Task[None]] = []

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Accepts from the sockets in uvicorn's place."""
        await super().startup([] if sockets else None)
        connections = Connections(self._pool.settings)
        connect = partial(Connection, connections, config=self.config, server_state=self.server_state, app_state={})
        self._accepting = [asyncio.create_task(connections.accept(listener, connect)) for listener in sockets or ()]

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and not self._pool.is_draining:
            self._drain_deadline = time.monotonic() + self._pool.settings.drain_seconds
            self._pool.drain()
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        pool = self._pool
        is_drained = pool.is_draining and (not pool.in_flight or time.monotonic() > self._drain_deadline)
        return is_drained or pool.has_failed or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stopping the engines ends each open request with an error, which clients read while the caches are saved."""
        discovery.forget()
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        spare_seconds = max(0.0, self._drain_deadline - time.monotonic())
        await asyncio.gather(self._pool.close(spare_seconds), super().shutdown(sockets))
