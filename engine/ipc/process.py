"""The server's side of the engine: starts its process, routes its updates, and starts it again if it dies."""

import asyncio
import itertools
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from luce.engine.ipc.launcher import Launcher
from luce.engine.ipc.messages import Cancel, Failed, Rank, Ranked, Ready, Report, Stop, Submit, read_framed
from luce.engine.ipc.outbox import Outbox
from luce.engine.ipc.pixels import PixelSender
from luce.engine.scheduling.relevance import Ranking
from luce.engine.scheduling.requests import Request, Update
from luce.engine.startup.loading import EngineLoader, Prepared
from luce.engine.startup.memory import MemoryPlan
from luce.errors import LuceError
from luce.progress import notice

_MAX_RETRY_SECONDS = 30


class EngineDown(LuceError):
    """The engine is loading, has died, or is being stopped."""


Listener = Callable[[Update | EngineDown], None]


class Engine(Protocol):
    """All that the server asks of an engine. Every call but `rank` returns at once."""

    @property
    def plan(self) -> MemoryPlan:
        """Raises EngineDown unless requests are being taken."""

    @property
    def restarts(self) -> int: ...

    @property
    def report(self) -> Report: ...

    def submit(self, request: Request, listener: Listener) -> int:
        """Returns the key for `cancel`. The listener's last call is an update with a finish, or an EngineDown."""

    def cancel(self, key: int) -> None: ...

    async def rank(self, text: str, question: str) -> Ranking: ...


class EngineProcess:
    """Runs the engine in a child process, which calls `load`. That must be a module's function, since it is pickled.

    When `run` is cancelled, the engine saves its prefix cache. A second cancellation, or the timeout, cuts that short.
    The timeout is `save_seconds`, and by default `prefix_cache.shutdown_seconds`.
    """

    def __init__(
        self,
        prepared: Prepared,
        load: EngineLoader,
        *,
        save_seconds: float | None = None,
        launcher: Launcher | None = None,
    ) -> None:
        self._prepared, self._load, self._launcher = prepared, load, launcher or Launcher()
        self._save_seconds = prepared.config.prefix_cache.shutdown_seconds if save_seconds is None else save_seconds
        self._keys = itertools.count()
        self._listeners: dict[int, Listener] = {}
        self._slot_keepers: set[int] = set()  # these requests need a Cancel even after they have finished
        self._rankings: dict[int, asyncio.Future[Ranking]] = {}
        self._plan: MemoryPlan | None = None
        self._down_reason = "the model is loading"
        self._outbox: Outbox | None = None
        self._pixels = PixelSender(prepared.config)
        self._last_message_at = 0.0
        self._loads = 0
        self.restarts, self.report = 0, Report()

    @property
    def plan(self) -> MemoryPlan:
        if self._plan is None:
            raise EngineDown(self._down_reason)
        return self._plan

    def submit(self, request: Request, listener: Listener) -> int:
        key = self._new_key()
        self._listeners[key] = listener
        if request.keeps_slot:
            self._slot_keepers.add(key)
        self._send(Submit(key, self._pixels.stripped(request)))
        return key

    def cancel(self, key: int) -> None:
        if self._listeners.pop(key, None) or key in self._slot_keepers:
            self._slot_keepers.discard(key)
            self._send(Cancel(key))

    async def rank(self, text: str, question: str) -> Ranking:
        key = self._new_key()
        self._rankings[key] = asyncio.get_running_loop().create_future()
        self._send(Rank(key, text, question))
        try:
            return await self._rankings[key]
        finally:
            del self._rankings[key]
            self._send(Cancel(key))

    @property
    def _has_requests(self) -> bool:
        return bool(self._listeners or self._rankings)

    def _new_key(self) -> int:
        if self._plan is None:
            raise EngineDown(self._down_reason)
        if not self._has_requests:
            self._last_message_at = asyncio.get_running_loop().time()
        return next(self._keys)

    def _answer(self, key: int, answer: Ranking | LuceError) -> None:
        if (future := self._rankings.get(key)) and not future.done():
            if isinstance(answer, LuceError):
                future.set_exception(answer)
            else:
                future.set_result(answer)

    async def run(self, on_ready: Callable[[MemoryPlan], None]) -> None:
        """Keeps an engine alive until cancelled. Raises LuceError if the first one cannot load.

        It may be called again after it has ended.
        """
        self._down_reason, self._loads, delay = "the model is loading", 0, 0
        while True:
            loads = self._loads
            try:
                reason = await self._run_once(on_ready)
            except OSError as error:  # the system may be short of descriptors or of memory for a while
                reason = f"the engine's process could not be started ({error})"
            if not self._loads:
                raise LuceError(reason)
            self.restarts += 1
            notice(f"The engine is restarting: {reason}")
            delay = 0 if self._loads > loads else min(2 * delay + 1, _MAX_RETRY_SECONDS)
            await asyncio.sleep(delay)

    async def _run_once(self, on_ready: Callable[[MemoryPlan], None]) -> str:
        """Runs one engine process from its start to its end, and returns why it ended."""
        child = await self._launcher.launch()
        process, reader, self._outbox = child.process, child.reader, Outbox(child.writer)
        self._pixels = PixelSender(self._prepared.config)  # the new process has no pixels
        self._send((self._prepared, self._load))
        tasks = [asyncio.create_task(self._receive(reader, process, on_ready)), asyncio.create_task(self._watchdog())]
        try:
            reason = await next(iter(asyncio.as_completed(tasks)))
            self._go_down(f"the engine is restarting: {reason}")
            return reason
        except asyncio.CancelledError:
            await self._stop(process)
            raise
        finally:
            for task in tasks:
                task.cancel()
            self.report = Report()
            await child.kill()

    async def _stop(self, process: asyncio.subprocess.Process) -> None:
        """Ends the requests, and gives the engine some time to save its prefixes."""
        settings, is_ready = self._prepared.config.prefix_cache, self._plan is not None
        for key in (*self._listeners, *self._rankings):
            self._send(Cancel(key))
        self._go_down("the server is shutting down")
        if is_ready and settings.disk_gb:
            self._send(Stop())
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), self._save_seconds)

    async def _receive(
        self, reader: asyncio.StreamReader, process: asyncio.subprocess.Process, on_ready: Callable[[MemoryPlan], None]
    ) -> str:
        loop = asyncio.get_running_loop()
        while True:
            try:
                message = await read_framed(reader)
            except EOFError:
                return _describe_exit(await process.wait())
            self._last_message_at = loop.time()
            match message:
                case list(updates):
                    for fields in updates:
                        self._deliver(Update(*fields))
                case Ranked(key, answer):
                    self._answer(key, LuceError(answer) if isinstance(answer, str) else answer)
                case Ready(plan):
                    self._plan = plan
                    self._loads += 1
                    on_ready(plan)
                case Report():
                    self.report = message
                case Failed(reason):
                    return reason

    async def _watchdog(self) -> str:
        """Returns once the engine has requests, but has sent nothing for `serve.stall_seconds`."""
        limit = self._prepared.config.serve.stall_seconds
        loop = asyncio.get_running_loop()
        while not self._has_requests or loop.time() - self._last_message_at < limit:
            await asyncio.sleep(limit / 4)
        return f"a step took over serve.stall_seconds={limit:g}"

    def _deliver(self, update: Update) -> None:
        listener = self._listeners.get(update.key)  # None when its Cancel is still on the way
        if listener:
            if update.finish:
                del self._listeners[update.key]
            listener(update)

    def _send(self, message: object) -> None:
        if self._outbox:
            self._outbox.send(message)

    def _go_down(self, why: str) -> None:
        self._plan, self._down_reason = None, why
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener(EngineDown(why))
        for key in self._rankings:
            self._answer(key, EngineDown(why))


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "the engine's process was killed; if the system ran out of memory, lower kv.context"
    how = f"died of a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    return f"the engine's process {how}; `luce check` tests the device and its driver"
