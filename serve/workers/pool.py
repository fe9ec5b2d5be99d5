"""Runs jobs in worker processes, under the limits of `serve.prepare_*`.

Every job starts in the fast lane. One that is still running after a second moves to the slow lane, at a lower priority.
So slow jobs queue behind each other, and never hold up an ordinary request for long.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import lru_cache
from time import monotonic
from typing import Any, Generic, TypeVar

from luce.conf.schema.serve import ServeConfig
from luce.engine.ipc.process import EngineDown
from luce.errors import LuceError
from luce.progress import notice
from luce.serve.http.errors import ApiError, internal_error
from luce.serve.workers.messages import FIRST_STAGE, Done, Job, Log, Query, Stage
from luce.serve.workers.process import ForkServer, Worker

State = TypeVar("State")
Result = TypeVar("Result")
Answer = Callable[[Any], object]

_FAST_SECONDS = 1.0
_POLL_SECONDS = 0.1
# The timeout is in CPU time, so that a busy machine refuses no valid request.
# A worker that gets no CPU time at all is killed after this many times as long.
_WALL_CLOCK_FACTOR = 30
# A worker that has grown by more is replaced after its job, which returns the memory to the system.
_MAX_GROWTH_BYTES = 64 * 2**20
# One idle worker is kept for ever. The others are kept for this long.
_IDLE_SECONDS = 10.0


class _Attempt:
    """One run of a job in one worker."""

    def __init__(self, worker: Worker, job: Job, answer: Answer | None, settings: ServeConfig) -> None:
        self.worker, self._answer, self._settings, self.stage = worker, answer, settings, FIRST_STAGE
        self._started = monotonic()
        self._cpu_at_start = self._cpu_at_stage = worker.cpu_seconds()
        self.outcome = asyncio.create_task(self._converse(job))

    async def ends_within(self, seconds: float) -> bool:
        """Raises ApiError if the job exceeds a timeout first."""
        while not (await asyncio.wait([self.outcome], timeout=_POLL_SECONDS))[0]:
            cpu_seconds, elapsed = self.worker.cpu_seconds(), monotonic() - self._started
            if self.stage.timeout_key:
                self._check_timeout(self.stage.timeout_key, cpu_seconds - self._cpu_at_stage)
            self._check_timeout("prepare_seconds", max(cpu_seconds - self._cpu_at_start, elapsed / _WALL_CLOCK_FACTOR))
            if elapsed > seconds:
                return False
        return True

    def _check_timeout(self, key: str, seconds: float) -> None:
        if seconds > (timeout := getattr(self._settings, key)):
            raise self.error(f"took over serve.{key}={timeout:g}")

    def error(self, what_happened: str) -> ApiError:
        return ApiError(f"{self.stage.activity} {what_happened}; {self.stage.remedy}", code="limit_exceeded")

    async def _converse(self, job: Job) -> Done | None:
        """Returns None if the worker dies."""
        await self.worker.send(job)
        while True:
            try:
                message = await self.worker.receive()
            except EOFError:
                return None
            match message:
                case Done():
                    return message
                case Stage():
                    self.stage = message
                    if message.timeout_key:
                        self._cpu_at_stage = self.worker.cpu_seconds()
                    if message.restarts_timeout:
                        self._cpu_at_start = self.worker.cpu_seconds()
                case Query(question) if self._answer:
                    await self.worker.send(self._answer(question))
                case Log(text):
                    _log_once(text)


class WorkerPool(Generic[State]):
    """`factory` makes the state that every job is given. It, the jobs and their results must be picklable.

    A job may be run twice, so it must have no side effect.
    """

    def __init__(self, settings: ServeConfig, factory: Callable[[], State]) -> None:
        self._settings, self._factory = settings, factory
        self._fast_lane, self._slow_lane = (asyncio.Semaphore(settings.prepare_workers) for _ in range(2))
        self._fork_server: ForkServer | None = None
        self._idle: dict[Worker, asyncio.TimerHandle] = {}  # the most recently used is last
        self._is_closed = False

    def reload(self, factory: Callable[[], State]) -> None:
        """Replaces the state. A job that is running finishes with the old state."""
        self._factory = factory
        self._kill_idle_workers()
        if self._fork_server:
            self._fork_server.load(factory)

    def close(self) -> None:
        """Kills the workers. Their jobs, and all later ones, raise EngineDown."""
        self._is_closed = True
        self._stop_fork_server()

    async def run(self, function: Callable[[State], Result], answer: Answer | None = None) -> Result:
        """Cancelling this call kills the job. `answer` replies to the job's `ask_server`.

        Raises the job's own LuceError, or an ApiError that names the stage in which the job exceeded a limit.
        If `answer` raises, the job is killed and the exception is passed on.
        """
        job = Job(function, self._settings.prepare_mib)
        async with AsyncExitStack() as cleanup:
            async with self._fast_lane:
                attempt = await self._start(job, answer, cleanup)
                factory = self._factory
                has_ended = await attempt.ends_within(_FAST_SECONDS)
            if not has_ended:
                must_wait = self._slow_lane.locked()
                if must_wait:  # a job holds no memory while it waits
                    await cleanup.aclose()
                await cleanup.enter_async_context(self._slow_lane)
                if must_wait:
                    attempt = await self._start(job, answer, cleanup)
                attempt.worker.lower_priority()
                await attempt.ends_within(math.inf)
            if (done := attempt.outcome.result()) is None:
                self._check_open()
                raise attempt.error(f"ran out of stack, or of memory (serve.prepare_mib={job.memory_mib})")
            if has_ended and done.grown_bytes < _MAX_GROWTH_BYTES and factory is self._factory:
                cleanup.pop_all()
                self._keep(attempt.worker)
        result: Result = _value_of(done)
        return result

    async def _start(self, job: Job, answer: Answer | None, cleanup: AsyncExitStack) -> _Attempt:
        try:
            attempt = _Attempt(await self._live_worker(), job, answer, self._settings)
        except OSError as error:
            raise EngineDown(f"a worker process could not be started ({error})") from error
        cleanup.callback(attempt.worker.kill)
        cleanup.callback(attempt.outcome.cancel)
        return attempt

    async def _live_worker(self) -> Worker:
        while True:
            self._check_open()
            if self._fork_server is None or not self._fork_server.is_alive:
                self._stop_fork_server()
                fork_server = ForkServer()
                fork_server.load(self._factory)
                self._fork_server = fork_server
            is_new, factory = not self._idle, self._factory
            worker = self._fork_server.fork() if is_new else self._take(next(reversed(self._idle)))
            try:
                is_alive = await worker.started()
            except asyncio.CancelledError:
                if factory is self._factory:
                    self._keep(worker)
                else:
                    worker.kill()
                raise
            if is_alive and factory is self._factory:
                return worker
            worker.kill()
            if is_new and not is_alive:
                self._check_open()
                raise EngineDown("a worker process could not be started; the server's log says why")

    def _keep(self, worker: Worker) -> None:
        def retire() -> None:
            if worker is not next(reversed(self._idle)):
                self._take(worker).kill()

        self._idle[worker] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, retire)

    def _take(self, worker: Worker) -> Worker:
        self._idle.pop(worker).cancel()
        return worker

    def _kill_idle_workers(self) -> None:
        for worker in list(self._idle):
            self._take(worker).kill()

    def _stop_fork_server(self) -> None:
        self._kill_idle_workers()
        if self._fork_server:
            self._fork_server.close()
            self._fork_server = None

    def _check_open(self) -> None:
        if self._is_closed:
            raise EngineDown("the server is shutting down")


def _value_of(done: Done) -> Any:
    if isinstance(done.error, LuceError):
        raise done.error
    if done.error:
        notice(done.error.rstrip())
        raise internal_error()
    return done.value


# A worker knows only what it has logged itself, and an agent repeats its request's oddities on every turn.
_log_once = lru_cache(maxsize=1024)(notice)
