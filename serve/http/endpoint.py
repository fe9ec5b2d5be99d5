"""Answers a request in any dialect. A request is validated and tokenized before any response header is sent."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import TypeVar

from fastapi import Request, Response
from pydantic_core import to_json

from luce.errors import LuceError
from luce.serve.chat.prompts import Prompt
from luce.serve.http import preparation
from luce.serve.http.choices import Choices
from luce.serve.http.dialect import DialectBody, Writer
from luce.serve.http.errors import ContextOverflow, as_api_error
from luce.serve.http.preparation import PreparedRequest, WorkerModel
from luce.serve.http.transport import EventStream, read_body, while_connected
from luce.serve.images.cache import ImageLease
from luce.serve.monitoring.request_log import log_entry
from luce.serve.openai.responses_request import ResponsesBody
from luce.serve.pool.names import requested_name
from luce.serve.pool.pool import Lease, ModelPool
from luce.serve.pool.served import ServedModel

Result = TypeVar("Result")

# Parsing a body of this size holds up the event loop for a few milliseconds at most. A worker parses a larger one.
_INLINE_PARSE_BYTES = 2**18


def endpoint(pool: ModelPool, schema: type[DialectBody]) -> Callable[[Request], Awaitable[Response]]:
    def job_for(served: ServedModel, data: bytes) -> Callable[[WorkerModel], PreparedRequest]:
        return partial(preparation.prepare_request, data=data, schema=schema, context=served.context)

    async def answer(request: Request) -> Response:
        with ExitStack() as cleanup:
            served, images, prepared = await _prepare(pool, request, job_for, cleanup, generates=True)
            try:
                if isinstance(prepared.prompt, ContextOverflow):
                    raise prepared.prompt
                lease = cleanup.enter_context(closing(pool.lease(served, prepared.options.keep_alive)))
                run = _Run(request, lease, images, prepared, [prepared.prompt, *prepared.further_prompts])
                cleanup.callback(run.close)
                return await (run.stream(cleanup) if prepared.stream else run.whole_response())
            except ContextOverflow as error:
                if prepared.stream and schema is ResponsesBody and "originator" in request.headers:
                    log_entry(request.scope).error = str(error)
                    # Codex, which sends that header, recognises an overflow only as the last event of a stream.
                    frames = prepared.writer.first_frames(0) + prepared.writer.error_frame(error)
                    return Response(frames, media_type="text/event-stream")
                raise

    return answer


async def run_job(pool: ModelPool, request: Request, job: Callable[..., Result], **arguments: object) -> Result:
    """Calls `job(model, data=body, **arguments)` in a worker of the model that the body names. It loads no engine."""

    def job_for(_: ServedModel, data: bytes) -> Callable[[WorkerModel], Result]:
        return partial(job, data=data, **arguments)

    with ExitStack() as cleanup:
        return (await _prepare(pool, request, job_for, cleanup, generates=False))[2]


async def _prepare(
    pool: ModelPool,
    request: Request,
    job_for: Callable[[ServedModel, bytes], Callable[[WorkerModel], Result]],
    cleanup: ExitStack,
    *,
    generates: bool,
) -> tuple[ServedModel, ImageLease, Result]:
    """The job is killed if the client disconnects. `cleanup` closes the lease on the request's images."""
    served = pool.default
    if len(pool.models) == 1:  # the model is known, so a full queue can refuse the request before its body is read
        served.service.check_queue_limit(generates=generates)
    with served.service.buffering() as count_bytes:
        data = await read_body(request, pool.settings.body_mib, count_bytes)
        if len(pool.models) > 1:
            served = pool.choose(await _name_in(pool, request, data))
        log_entry(request.scope).served = served
        with served.service.preparing(generates=generates):
            images = cleanup.enter_context(closing(served.service.lease_images(generates=generates)))
            job = served.service.in_worker(job_for(served, data), images)
            return served, images, await while_connected(request.receive, job)


async def _name_in(pool: ModelPool, request: Request, data: bytes) -> str | None:
    if len(data) <= _INLINE_PARSE_BYTES:
        return requested_name(data=data)
    return await while_connected(request.receive, pool.default.service.in_worker(partial(requested_name, data=data)))


class _Run:
    """Takes a prepared request through its model's load, PFlash and the engine. The caller must `close` it."""

    def __init__(
        self, request: Request, lease: Lease, images: ImageLease, prepared: PreparedRequest, prompts: list[Prompt]
    ) -> None:
        self._images = images
        self._request, self._lease, self._prepared, self._prompts = request, lease, prepared, prompts
        self._service, self._writer = lease.served.service, prepared.writer
        self._heartbeat_seconds = self._service.settings.heartbeat_seconds
        self._starting: asyncio.Task[Choices] | None = None
        self._choices: Choices | None = None

    def close(self) -> None:
        if self._starting and not self._starting.cancel() and not self._starting.cancelled():
            self._starting.exception()  # asyncio would log an error that no client is left to read
        if self._choices:
            self._choices.close()

    async def whole_response(self) -> Response:
        choices = await self._start_while_connected()
        ends = await while_connected(self._request.receive, choices.ends())
        return Response(to_json(self._writer.choices_body(ends), inf_nan_mode="null"), media_type="application/json")

    async def stream(self, cleanup: ExitStack) -> Response:
        """The response takes over `cleanup`.

        The headers wait for the model's load until the first heartbeat is due, so that a quick failure gets its status.
        """
        if self._lease.is_held or await while_connected(self._request.receive, self._is_granted_soon()):
            await self._start_while_connected()
        return EventStream(self._frames(), cleanup.pop_all().close, self._writer.MEDIA_TYPE)

    async def _is_granted_soon(self) -> bool:
        try:
            await asyncio.wait_for(self._lease.granted(), self._heartbeat_seconds)
        except TimeoutError:
            return False
        return True

    async def _start_while_connected(self) -> Choices:
        if self._lease.is_held and not any(map(self._needs_compression, self._prompts)):
            return await self._start()  # it does not wait, so no other request can pass this one
        return await while_connected(self._request.receive, self._start())

    def _needs_compression(self, prompt: Prompt) -> bool:
        return self._service.model.compressor.keep(len(prompt.tokens)) < 1

    async def _start(self) -> Choices:
        await self._lease.granted()
        for index, prompt in enumerate(self._prompts):
            if self._needs_compression(prompt):
                self._prompts[index] = await self._service.compressed(prompt)
        prompts = list(map(self._images.with_pixels, self._prompts))
        self._choices = Choices(self._service, prompts, self._prepared.options)
        entry = log_entry(self._request.scope)
        entry.meter, entry.image_tokens = self._choices.meter, sum(image.tokens for image in prompts[0].images)
        return self._choices

    async def _frames(self) -> AsyncIterator[bytes]:
        """Sends a heartbeat whenever the client has had no frame for a while, even if tokens flow into a buffer."""
        writer = self._writer
        yield writer.first_frames(len(self._prompts[0].tokens))
        try:
            if (choices := self._choices) is None:
                self._starting = asyncio.create_task(self._start())
                while not (await asyncio.wait([self._starting], timeout=self._heartbeat_seconds))[0]:
                    yield writer.heartbeat()
                choices = self._starting.result()
            while not choices.have_ended:
                yield await _next_frames(choices, writer, self._heartbeat_seconds)
        except LuceError as error:
            log_entry(self._request.scope).error = str(error)
            yield writer.error_frame(as_api_error(error))


async def _next_frames(choices: Choices, writer: Writer, heartbeat_seconds: float) -> bytes:
    data = b""
    try:
        async with asyncio.timeout(heartbeat_seconds):
            while not data and not choices.have_ended:
                events = await choices.events()
                data = b"".join(frame for choice, event in events for frame in writer.choice_frames(choice, event))
    except TimeoutError:
        return writer.heartbeat()
    return data
