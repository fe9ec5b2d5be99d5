"""Admission control for one model: it bounds the requests in flight, and admits none while the server drains."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from prometheus_client import generate_latest

from luce.conf.schema.serve import ServeConfig
from luce.engine.ipc.process import Engine, EngineDown
from luce.engine.startup.memory import MemoryPlan
from luce.errors import LuceError
from luce.progress import notice
from luce.serve.chat.capabilities import TemplateCapabilities
from luce.serve.chat.compression import compression_of
from luce.serve.chat.prompts import Prompt
from luce.serve.chat.replay import ReplyRecorder
from luce.serve.http.errors import busy
from luce.serve.http.preparation import WorkerModel, probe_template, rebuild_prompt
from luce.serve.images.cache import FindImages, ImageCache, ImageLease, StoreImage
from luce.serve.model import Model, Options
from luce.serve.monitoring.metrics import Metrics, RequestMeter, ServerState, StateCollector
from luce.serve.output.reply import Reply
from luce.serve.workers.pool import WorkerPool

Result = TypeVar("Result")

# The bodies that are held in memory together may take this many times `serve.body_mib`.
_BUFFERED_BODIES = 16
_NO_CAPABILITIES = TemplateCapabilities(None, supports_reasoning=False, keeps_reasoning=False, system_in_place=False)


class Service:
    def __init__(self, model: Model, engine: Engine, settings: ServeConfig) -> None:
        self.model, self.settings, self._engine = model, settings, engine
        self.metrics = Metrics()
        self.is_draining = False
        self.waiting_for_load = 0  # the pool counts these requests
        self._replies: set[Reply] = set()
        self._preparing = self._buffered_bytes = 0
        self._workers, self._workers_model = WorkerPool(settings, _worker_factory(model)), model
        self._images = ImageCache(settings.images)
        self._probe: asyncio.Task[None] | None = None
        self.metrics.register(StateCollector(self._state))

    @property
    def plan(self) -> MemoryPlan:
        """Raises EngineDown unless the server is accepting requests."""
        if self.is_draining:
            raise EngineDown("the server is shutting down")
        return self._engine.plan

    @property
    def in_flight(self) -> int:
        return len(self._replies) + self._preparing + self.waiting_for_load

    def lease_images(self, *, generates: bool) -> ImageLease:
        self._follow_model()
        return ImageLease(self._images, needs_pixels=generates)

    def start_workers(self) -> None:
        """Starts the workers ahead of the first request, and has one probe the chat template."""
        self._probe = asyncio.create_task(self._probe_template(self.model))

    async def template_probed(self) -> None:
        """After this, reading `model.capabilities` does not run the template in the server's process."""
        if self._probe:
            await asyncio.shield(self._probe)

    def close(self) -> None:
        self._workers.close()

    @contextmanager
    def preparing(self, *, generates: bool = True) -> Iterator[None]:
        """Counts a request as waiting while it is prepared. Raises a 429 if the queue is full."""
        self.check_queue_limit(generates=generates)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    @contextmanager
    def buffering(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that counts the bytes of a body as they arrive. It raises a 429 past the shared budget."""
        own_bytes = 0

        def count(size: int) -> None:
            nonlocal own_bytes
            own_bytes += size
            self._buffered_bytes += size
            budget_mib = _BUFFERED_BODIES * self.settings.body_mib
            # A small body always passes, so that large ones cannot lock it out.
            if self._buffered_bytes > budget_mib * 2**20 and own_bytes > 2**20:
                raise busy(f"{budget_mib} MiB of request bodies are waiting already")

        try:
            yield count
        finally:
            self._buffered_bytes -= own_bytes

    async def in_worker(self, job: Callable[[WorkerModel], Result], images: ImageLease | None = None) -> Result:
        """Runs a job on untrusted input. Cancelling the call kills the job. A job that loads images needs a lease."""

        def answer(question: FindImages | StoreImage | Sequence[bytes]) -> object:
            if isinstance(question, FindImages | StoreImage):
                return images and images.answer(question)
            return self.model.replays.first_of(question)

        self._follow_model()
        return await self._workers.run(job, answer)

    async def compressed(self, prompt: Prompt) -> Prompt:
        with self.preparing():
            compression = await asyncio.to_thread(compression_of, self.model, prompt, self.plan.request_context)
            if not compression:
                return prompt
            ranking = await self._engine.rank(compression.cut.new, compression.cut.question)
            texts = await asyncio.to_thread(self.model.compressor.apply, compression.cut, ranking)
            job = partial(rebuild_prompt, original=replace(prompt, record_reply=None), texts=texts)
            return compression.with_statistics(await self.in_worker(job))

    def start(self, prompt: Prompt, options: Options, *, is_admitted: bool = False) -> Reply:
        """`is_admitted` is for the later choices of a request, which must not get a 429."""
        if isinstance(prompt.record_reply, ReplyRecorder):  # a worker has no replay cache of its own
            prompt = replace(prompt, record_reply=replace(prompt.record_reply, replays=self.model.replays))
        generation = self.model.generation(prompt, options, self.plan.request_context)
        if not is_admitted:
            self.check_queue_limit()
        reply = Reply(self._engine, generation, RequestMeter(self.metrics), self._replies.discard)
        self._replies.add(reply)
        return reply

    def exposition(self) -> bytes:
        """Returns the metrics in Prometheus's text format."""
        return generate_latest(self.metrics.registry)

    def check_queue_limit(self, *, generates: bool = True) -> None:
        """A request that only counts tokens does not wait for the engine, so the engine's queue does not hold it up."""
        ahead = self.in_flight if generates else self._preparing
        if ahead >= self.settings.max_running + self.settings.max_waiting:
            raise busy(f"serve.max_waiting={self.settings.max_waiting} requests are waiting already")

    def _follow_model(self) -> None:
        """A caller may have replaced `model`."""
        if self._workers_model is not self.model:
            self._workers_model, self._images = self.model, ImageCache(self.settings.images)
            self._workers.reload(_worker_factory(self.model))

    async def _probe_template(self, model: Model) -> None:
        try:
            model.capabilities = await self.in_worker(probe_template)
        except LuceError as error:
            model.capabilities = _NO_CAPABILITIES
            if not isinstance(error, EngineDown):
                notice(f"Only /v1/completions will work, because {error}.")

    def _state(self) -> ServerState:
        running, plan = sum(reply.has_begun for reply in self._replies), None
        with suppress(EngineDown):
            plan = self.plan
        engine = self._engine
        return ServerState(
            plan, running, self.in_flight - running, self.model.replays.size, engine.restarts, engine.report
        )


def _worker_factory(model: Model) -> Callable[[], WorkerModel]:
    return partial(WorkerModel, model.header, model.config, model.image_processor, model.no_images)
