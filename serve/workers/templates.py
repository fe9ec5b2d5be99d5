"""Renders a chat template, or runs another job, under the workers' limits, for the commands that have no server."""

import asyncio
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

from luce.conf.schema import Config
from luce.conf.schema.serve import ServeConfig
from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.models.text.chat import ChatTemplate, Messages
from luce.serve.http.errors import ApiError
from luce.serve.workers.pool import WorkerPool
from luce.serve.workers.worker import stage

Result = TypeVar("Result")

TEMPLATE_ACTIVITY = "rendering the model's chat template"


class BoundedTemplate(ChatTemplate):
    """Each render runs in a worker, within `serve.prepare_seconds` and `serve.prepare_mib`.

    After one render has exceeded a limit, every later one fails at once.
    Otherwise each of the probes of a template's capabilities would wait for the timeout.
    """

    def __init__(self, header: Header, config: Config) -> None:
        super().__init__(header, config.model.chat_template)
        self._pickled = pickle.dumps(ChatTemplate(header, config.model.chat_template))
        self._workers = _workers(config.serve.prepare_seconds, config.serve.prepare_mib)
        self._limit_error: LuceError | None = None

    def render(self, messages: Messages, /, *, add_generation_prompt: bool = True, **variables: Any) -> str:
        if self._limit_error:
            raise self._limit_error
        variables["add_generation_prompt"] = add_generation_prompt
        try:
            return self._workers.run(partial(_render, self._pickled, messages, variables))
        except ApiError as error:
            self._limit_error = error
            raise


def run_bounded(settings: ServeConfig, function: Callable[[], Result]) -> Result:
    """Calls a picklable function in a worker, and waits for its result."""
    return _workers(settings.prepare_seconds, settings.prepare_mib).run(partial(_call, function))


class _Workers:
    """Runs a WorkerPool on a thread of its own, so that synchronous code can use it. It ends with this process."""

    def __init__(self, settings: ServeConfig) -> None:
        self._pool, self._loop = WorkerPool(settings, _no_state), asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="template workers", daemon=True).start()
        # The first worker starts while the caller loads its model. The loop holds only a weak reference to the task.
        self._warm_up = self.submit(repr)

    def submit(self, job: Callable[[None], Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(self._pool.run(job), self._loop)

    def run(self, job: Callable[[None], Result]) -> Result:
        future = self.submit(job)
        try:
            return future.result()
        finally:
            future.cancel()  # this kills the worker after Ctrl-C


@cache
def _workers(seconds: float, memory_mib: int) -> _Workers:
    return _Workers(ServeConfig(prepare_seconds=seconds, prepare_mib=memory_mib))


def _no_state() -> None:
    """Unpickling this function makes the fork server import the module, so that no job's limits pay for that."""


def _call(function: Callable[[], Result], _: None) -> Result:
    return function()


def _render(pickled: bytes, messages: Messages, variables: dict[str, Any], _: None) -> str:
    with stage(TEMPLATE_ACTIVITY, "set model.chat_template to a template that works"):
        return _unpickled(pickled).render(messages, **variables)


@lru_cache(maxsize=4)
def _unpickled(pickled: bytes) -> ChatTemplate:
    """The cache keeps a template compiled between renders."""
    template: ChatTemplate = pickle.loads(pickled)
    return template
