"""Loads and unloads the served models as requests need them.

A request holds a lease on its model from before it is submitted until it ends, and a leased model is never unloaded.
Leases on one device are granted in FIFO order, so no model starves.
A model that must make room for an earlier request takes no new lease, finishes its requests and is unloaded.
"""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from luce.engine.ipc.launcher import Launcher
from luce.engine.ipc.process import EngineDown
from luce.progress import notice
from luce.serve.pool.eviction import choose_victims
from luce.serve.pool.names import name_key
from luce.serve.pool.served import ModelState, ServedModel

# For this long after a failed load, requests get its error at once.
# Otherwise a client that retries would keep evicting the models that work.
RETRY_SECONDS = 10.0


class Lease:
    """A request's claim on a model. The caller must `close` it."""

    def __init__(self, served: ServedModel, on_close: Callable[["Lease"], None]) -> None:
        self.served, self._on_close = served, on_close
        self.is_held = False
        self._error: str | None = None
        self._is_decided = asyncio.Event()

    async def granted(self) -> None:
        """Waits until the model is loaded. Raises EngineDown if it fails to load. The wait may be cancelled."""
        await self._is_decided.wait()
        if self._error:
            raise EngineDown(self._error)

    def close(self) -> None:
        self._on_close(self)

    def decide(self, error: str | None = None) -> None:
        self.is_held, self._error = error is None, error
        self._is_decided.set()


class ModelPool:
    """The first model is the default, and its settings are the server's.

    `launcher` is the one that starts the models' engines. It keeps a process on standby while a model is unloaded.
    """

    def __init__(self, models: Sequence[ServedModel], launcher: Launcher | None = None) -> None:
        self.models, self.default, self._launcher = list(models), models[0], launcher
        self.settings = self.default.service.settings
        # This is called whenever a model's engine has become ready or has ended.
        self.on_change: Callable[[ServedModel], None] = lambda _: None
        self._waiting: list[Lease] = []
        self._idle_timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    @property
    def is_draining(self) -> bool:
        return self.default.service.is_draining

    @property
    def in_flight(self) -> int:
        return sum(served.service.in_flight for served in self.models)

    @property
    def has_failed(self) -> bool:
        """Tells whether every model has failed without ever loading, which leaves the server nothing to serve."""
        return all(served.state is ModelState.FAILED and not served.loads for served in self.models)

    def find(self, name: str | None) -> ServedModel | None:
        """Ignores case, and the `:latest` that Ollama's clients append."""
        key = name and name_key(name)
        return next((served for served in self.models if name_key(served.name) == key), None)

    def choose(self, name: str | None) -> ServedModel:
        """An unknown name gets the default model, because many clients send the name of a hosted one."""
        return self.find(name) or self.default

    def lease(self, served: ServedModel, keep_alive: float | None = None) -> Lease:
        """Starts to load the model if need be. `keep_alive` is its idle timeout in seconds, and negative for never."""
        lease = Lease(served, lambda closed: self._release(closed, keep_alive))
        if self._is_closed or self.is_draining:
            lease.decide("the server is shutting down")
        elif served.state is ModelState.FAILED and time.monotonic() - served.failed_at < RETRY_SECONDS:
            lease.decide(_load_failure(served))
        else:
            served.service.waiting_for_load += 1
            self._waiting.append(lease)
            self._schedule()
        return lease

    async def load(self, served: ServedModel, keep_alive: float | None = None) -> None:
        """Returns once the model is loaded. It tries a model that has failed again at once."""
        served.failed_at = -math.inf
        with closing(self.lease(served, keep_alive)) as lease:
            await lease.granted()

    async def unload(self, *models: ServedModel) -> None:
        """Returns once the models' running requests have ended, and their memory is free."""
        for served in models:
            served.is_unload_requested = served.holds_memory
        self._schedule()
        await asyncio.gather(*(served.engine_ended() for served in models))

    def start(self) -> None:
        """Loads the default model, and then each further one that fits beside those before it."""
        for served in self.models:
            served.service.start_workers()
            if victims := self._victims_for(served):
                cause = f"{served.name} cannot be loaded beside {', '.join(victim.name for victim in victims)}"
                remedy = "" if self.settings.max_loaded else " A smaller kv.context may let them share the device."
                notice(f"{cause}, so they are swapped on demand.{remedy}")
            else:
                self._start_engine(served)

    def drain(self) -> None:
        for served in self.models:
            served.service.is_draining = True

    async def close(self, spare_seconds: float = 0.0) -> None:
        """Stops all engines at once. Each request that is still open gets an error.

        The engines have `spare_seconds` to save their prefix caches, on top of `prefix_cache.shutdown_seconds`.
        """
        self._is_closed = True
        for lease in list(self._waiting):
            self._decide(lease, "the server is shutting down")
        for served in self.models:
            served.service.close()
            served.stop_engine(served.config.prefix_cache.shutdown_seconds + spare_seconds)
        await asyncio.gather(*(served.engine_ended() for served in self.models))
        if self._launcher:
            await self._launcher.close()

    def _schedule(self) -> None:
        if self._is_closed:
            return
        leaving = {served for served in self.models if served.is_unload_requested}
        blocked_devices: set[str] = set()
        for lease in list(self._waiting):
            served = lease.served
            if served.state is ModelState.LOADED and served not in leaving:
                self._decide(lease)
            elif served.state is not ModelState.LOADING and blocked_devices.isdisjoint(served.planned_by_device):
                victims = self._victims_for(served)
                if victims or served.holds_memory:
                    leaving.update(victims)
                    blocked_devices.update(served.planned_by_device)
                else:
                    self._start_engine(served)
        for served in self.models:
            if self._is_due_to_unload(served, is_leaving=served in leaving):
                served.stop_engine(served.config.prefix_cache.unload_seconds)
        self._set_idle_timer()
        states = {served.state for served in self.models}
        if self._launcher and ModelState.UNLOADED in states and ModelState.LOADING not in states:
            self._launcher.keep_standby()  # its imports would slow down a load that is in progress

    def _is_due_to_unload(self, served: ServedModel, *, is_leaving: bool) -> bool:
        if served.state is ModelState.LOADING:  # a load is abandoned only if no request waits for it
            return is_leaving and not any(lease.served is served for lease in self._waiting)
        is_idle = served.state is ModelState.LOADED and not served.leases
        return is_idle and (is_leaving or served.seconds_until_unload <= 0)

    def _set_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        idle = (served for served in self.models if served.state is ModelState.LOADED and not served.leases)
        if (delay := min((served.seconds_until_unload for served in idle), default=math.inf)) < math.inf:
            self._idle_timer = asyncio.get_running_loop().call_later(delay, self._schedule)

    def _victims_for(self, served: ServedModel) -> list[ServedModel]:
        return choose_victims(served, [other for other in self.models if other is not served], self.settings.max_loaded)

    def _start_engine(self, served: ServedModel) -> None:
        served.start_engine(lambda: self._on_engine_change(served))

    def _on_engine_change(self, served: ServedModel) -> None:
        """The requests that have waited for a load all run together, so that one swap serves as many as it can."""
        if served.state in (ModelState.LOADED, ModelState.FAILED):
            for lease in [lease for lease in self._waiting if lease.served is served]:
                self._decide(lease, _load_failure(served) if served.state is ModelState.FAILED else None)
        elif served.state is ModelState.UNLOADED and not self._is_closed:
            notice(f"Unloaded {served.name}.")
        self.on_change(served)
        self._schedule()

    def _decide(self, lease: Lease, error: str | None = None) -> None:
        self._stop_waiting(lease)
        lease.decide(error)
        lease.served.leases += lease.is_held

    def _stop_waiting(self, lease: Lease) -> None:
        self._waiting.remove(lease)
        lease.served.service.waiting_for_load -= 1

    def _release(self, lease: Lease, keep_alive: float | None) -> None:
        served = lease.served
        if lease.is_held:
            lease.is_held, served.last_used = False, time.monotonic()
            served.leases -= 1
            served.keep_alive = served.keep_alive if keep_alive is None else keep_alive
        elif lease in self._waiting:
            self._stop_waiting(lease)
        self._schedule()


def _load_failure(served: ServedModel) -> str:
    return f"{served.name} failed to load: {served.error}"
