"""Starts the HTTP server and its engine process, and shuts both down."""

import asyncio
import errno
import ipaddress
import signal
import socket
import time
from functools import partial
from types import FrameType

import uvicorn

from luce.conf.schema.serve import ServeConfig
from luce.engine.ipc.process import EngineProcess
from luce.engine.prefixes.files import prefixes_folder
from luce.engine.startup.loading import Prepared
from luce.engine.startup.memory import MemoryPlan
from luce.errors import LuceError
from luce.pipeline import load_engine
from luce.progress import notice
from luce.serve.chat.conversation import Json
from luce.serve.clients import discovery
from luce.serve.http.admission import Service
from luce.serve.http.app import create_app
from luce.serve.http.connections import Connection, Connections
from luce.serve.model import Model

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


def serve(listener: socket.socket, model: Model, prepared: Prepared, props: Json) -> None:
    """Returns on SIGTERM or Ctrl-C. Raises LuceError if the model cannot be loaded."""
    config = prepared.config
    host, port = listener.getsockname()[:2]

    async def run_server_and_engine() -> None:
        engine = EngineProcess(prepared, load_engine)
        service = Service(model, engine, config.serve)
        recording: list[asyncio.Task[None]] = []

        async def record_with_template(context: int) -> None:
            await service.template_probed()
            discovery.record(discovery.endpoint_of(config, host, port, context, model.capabilities))

        def announce(plan: MemoryPlan) -> None:
            context, url = plan.request_context, discovery.url_of(host, port)
            discovery.record(discovery.endpoint_of(config, host, port, context))
            recording[:] = [asyncio.create_task(record_with_template(context))]
            notice(f"Serving {model.name} on {config.hardware.name} at {url}/v1 with a context of {context} tokens.")

        running = asyncio.create_task(engine.run(announce))
        service.start_workers()
        await Server(service, props, running).serve([listener])
        if not running.cancelled():
            running.result()

    replays = prefixes_folder() / f"{prepared.identity}.npz" if config.prefix_cache.disk_gb else None
    if replays:
        model.replays.load(replays)
    try:
        asyncio.run(run_server_and_engine())
    finally:
        if replays and model.replays.size:
            model.replays.save(replays)


class Server(uvicorn.Server):
    """SIGTERM drains the requests in flight for up to `serve.drain_seconds`. Ctrl-C or a second signal does not."""

    def __init__(self, service: Service, props: Json, engine: asyncio.Task[None]) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(service, props),
                log_level="warning",
                lifespan="off",
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            )
        )
        self._service, self._engine = service, engine
        self._drain_deadline = 0.0
        self._accepting: list[asyncio.Task[None]] = []

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Accepts from the sockets in uvicorn's place."""
        await super().startup([] if sockets else None)
        connections = Connections(self._service.settings)
        connect = partial(Connection, connections, config=self.config, server_state=self.server_state, app_state={})
        self._accepting = [asyncio.create_task(connections.accept(listener, connect)) for listener in sockets or ()]

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and not self._service.is_draining:
            self._drain_deadline = time.monotonic() + self._service.settings.drain_seconds
            self._service.is_draining = True
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        service = self._service
        is_drained = service.is_draining and (not service.in_flight or time.monotonic() > self._drain_deadline)
        return is_drained or self._engine.done() or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stops the engine first, which frees the device and ends each open request with an error."""
        discovery.forget()
        self._service.close()
        self._engine.cancel()
        await asyncio.wait([self._engine])
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        await super().shutdown(sockets)
