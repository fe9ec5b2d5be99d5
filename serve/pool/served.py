"""One model of the pool: its service, and the life cycle of its engine process."""

import asyncio
import math
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

from luce.conf.schema import Config
from luce.engine.ipc.process import EngineDown
from luce.engine.startup.memory import MemoryPlan
from luce.errors import LuceError
from luce.progress import notice
from luce.serve.chat.conversation import Json
from luce.serve.http.admission import Service

# This loads an engine, reports its plan, and keeps it alive until it is cancelled. See `EngineProcess.run`.
RunEngine = Callable[[Callable[[MemoryPlan], None]], Awaitable[None]]


class ModelState(StrEnum):
    UNLOADED = "unloaded"
    LOADING = "loading"
    LOADED = "loaded"
    UNLOADING = "unloading"
    FAILED = "failed"  # the last load failed, and the model holds no memory


@dataclass(eq=False)
class ServedModel:
    """The tokenizer, the workers and the replay cache stay in place while the engine is unloaded.

    Only the ModelPool calls `start_engine` and `stop_engine`.
    """

    service: Service
    # The part of /props that cannot change while the server runs.
    props: Json
    run_engine: RunEngine
    # The plan for an otherwise empty device, which was made at start-up.
    planned: MemoryPlan
    device: str = "cpu"
    # See `Prepared.identity`. Without it, the replay cache is not stored.
    identity: str | None = None

    def __post_init__(self) -> None:
        self.state = ModelState.UNLOADED
        self.error: str | None = None  # the cause of the state FAILED
        self.loads = self.leases = 0
        self.last_used = self.failed_at = -math.inf  # both are readings of `time.monotonic`
        # A client's override of `serve.idle_minutes`, in seconds, which lasts until the model is unloaded.
        self.keep_alive: float | None = None
        self.is_unload_requested = False
        self._engine_task: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self.service.model.name

    @property
    def config(self) -> Config:
        return self.service.model.config

    @property
    def holds_memory(self) -> bool:
        return self.state not in (ModelState.UNLOADED, ModelState.FAILED)

    @property
    def plan(self) -> MemoryPlan:
        """The running engine's plan, or else the one from start-up."""
        with suppress(EngineDown):
            return self.service.plan
        return self.planned

    @property
    def planned_by_device(self) -> dict[str, list[MemoryPlan]]:
        """A model that is split by layers takes memory on further devices."""
        return self.planned.by_device(self.device)

    @property
    def context(self) -> int:
        return self.plan.request_context

    @property
    def idle_timeout(self) -> float:
        """The seconds without a request after which the model is unloaded. It is infinite for never."""
        if self.keep_alive is not None:
            return math.inf if self.keep_alive < 0 else self.keep_alive
        return 60 * self.service.settings.idle_minutes or math.inf

    @property
    def seconds_until_unload(self) -> float:
        """The idle timeout starts when the last request ends."""
        return self.idle_timeout if self.leases else self.last_used + self.idle_timeout - time.monotonic()

    def start_engine(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the engine is ready, and when it has ended."""

        def on_ready(_: MemoryPlan) -> None:
            if self.state is ModelState.LOADING:
                self.state, self.last_used = ModelState.LOADED, time.monotonic()
                self.loads += 1
            on_change()

        def on_end(task: asyncio.Task[None]) -> None:
            self._record_end(task)
            on_change()

        async def run() -> None:
            await self.run_engine(on_ready)

        self.state, self.error = ModelState.LOADING, None
        self._engine_task = asyncio.create_task(run())
        self._engine_task.add_done_callback(on_end)

    def stop_engine(self, save_seconds: float) -> None:
        """The engine has `save_seconds` to save its prefix cache. A later call can shorten that time."""
        if self._engine_task and self.holds_memory:
            if self.state is not ModelState.UNLOADING:
                self.state = ModelState.UNLOADING
                self._engine_task.cancel()
            asyncio.get_running_loop().call_later(save_seconds, self._engine_task.cancel)

    async def engine_ended(self) -> None:
        if self._engine_task:
            await asyncio.wait([self._engine_task])

    def _record_end(self, task: asyncio.Task[None]) -> None:
        self.state, self.keep_alive, self.is_unload_requested = ModelState.UNLOADED, None, False
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, LuceError):
                notice("".join(traceback.format_exception(error)).rstrip())
            self.state, self.error, self.failed_at = ModelState.FAILED, str(error), time.monotonic()
