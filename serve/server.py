"""Runs the application and its engine together, and ends them together."""

import asyncio
import errno
import ipaddress
import socket

import uvicorn

from luce.conf.schema import ServeConfig
from luce.engine.loading import Prepared
from luce.engine.memory import MemoryPlan
from luce.engine.process import EngineProcess
from luce.errors import LuceError
from luce.progress import notice
from luce.serve.app import create_app
from luce.serve.model import Model

_SHUTDOWN_SECONDS = 2  # for clients to read their last frame


def listen(settings: ServeConfig) -> socket.socket:
    """Takes the port, so that a busy one is found before any slow work."""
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
    # Connections inherit this. asyncio would not set it on this socket, and tokens would wait for the client's ACKs.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not settings.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        notice(f"Anyone who can reach {host} can use this server; set serve.api_key to require a key.")
    return listener


def serve(listener: socket.socket, model: Model, prepared: Prepared) -> None:
    """Returns on SIGTERM or Ctrl-C. Raises LuceError if the model cannot be loaded."""
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def announce(plan: MemoryPlan) -> None:
        device = prepared.config.hardware.name
        notice(f"Serving {model.name} on {device} at {url}/v1 with a context of {plan.request_context} tokens.")

    async def both() -> None:
        engine = EngineProcess(prepared)
        running = asyncio.create_task(engine.run(announce))
        app = create_app(model, engine, prepared.config.serve)
        config = uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
        await _Server(config, running).serve([listener])
        if not running.cancelled():
            running.result()

    asyncio.run(both())


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: asyncio.Task[None]) -> None:
        super().__init__(config)
        self._engine = engine

    async def on_tick(self, counter: int) -> bool:
        return self._engine.done() or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The engine goes first: that frees the device, and ends each open request with an error."""
        self._engine.cancel()
        await asyncio.wait([self._engine])
        await super().shutdown(sockets)
