"""The routes under /v1. A request is validated and tokenized before any response header is sent."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from luce.errors import LuceError
from luce.serve.anthropic.request import MessagesBody
from luce.serve.chat.conversation import Json
from luce.serve.http import preparation
from luce.serve.http.admission import Service
from luce.serve.http.choices import Choices
from luce.serve.http.dialect import DialectBody, Writer
from luce.serve.http.errors import ContextOverflow, as_api_error
from luce.serve.http.transport import EventStream, read_body, while_connected
from luce.serve.monitoring.request_log import log_entry
from luce.serve.openai.chat_request import ChatBody
from luce.serve.openai.completion_request import CompletionBody
from luce.serve.openai.responses_request import ResponsesBody

Result = TypeVar("Result")

_DIALECTS: dict[str, type[DialectBody]] = {
    "/chat/completions": ChatBody,
    "/completions": CompletionBody,
    "/responses": ResponsesBody,
    "/messages": MessagesBody,
}


def api_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())
    for path, schema in _DIALECTS.items():
        router.add_api_route(path, _endpoint(service, schema), methods=["POST"])

    @router.post("/messages/count_tokens")
    async def count_tokens(request: Request) -> Json:
        return {"input_tokens": await _prepare(service, request, preparation.count_tokens, schema=MessagesBody)}

    @router.post("/responses/input_tokens")
    async def input_tokens(request: Request) -> Json:
        count = await _prepare(service, request, preparation.count_tokens, schema=ResponsesBody)
        return {"object": "response.input_tokens", "input_tokens": count}

    @router.get("/models/{name:path}")
    async def model(name: str = "") -> Json:
        """The response has both OpenAI's fields and Anthropic's. Every name refers to the one served model."""
        name, context = service.model.name, service.plan.request_context
        created_at = datetime.fromtimestamp(started, UTC).isoformat()
        return {
            **{"id": name, "object": "model", "created": started, "owned_by": "luce"},
            **{"type": "model", "display_name": name, "created_at": created_at, "lifecycle": "active"},
            **dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), context),
            "synthetic_weights": service.model.synthetic,
        }

    @router.get("/models")
    async def models(client_version: str | None = None) -> Json:
        # Codex asks for a catalogue in its own format. An entry would replace its instructions, so the list is empty.
        catalogue: Json = {} if client_version is None else {"models": []}
        page = {"has_more": False, "first_id": service.model.name, "last_id": service.model.name}
        return {"object": "list", "data": [await model()]} | page | catalogue

    return router


def _endpoint(service: Service, schema: type[DialectBody]) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        context = service.plan.request_context
        prepared = await _prepare(service, request, preparation.prepare_request, schema=schema, context=context)
        prompt, writer = prepared.prompt, prepared.writer
        try:
            if isinstance(prompt, ContextOverflow):
                raise prompt
            prompts = [prompt, *prepared.further_prompts]
            for index, each in enumerate(prompts):
                if service.model.compressor.keep(len(each.tokens)) < 1:
                    prompts[index] = await while_connected(request.receive, service.compressed(each))
            choices = Choices(service, prompts, prepared.options)
        except ContextOverflow as error:
            if prepared.stream and schema is ResponsesBody and "originator" in request.headers:
                log_entry(request.scope).error = str(error)
                # Codex, which sends that header, recognises an overflow only as the last event of a stream.
                return Response(writer.first_frames(0) + writer.error_frame(error), media_type="text/event-stream")
            raise
        log_entry(request.scope).meter = choices.meter
        if prepared.stream:
            frames = _frames(choices, writer, len(prompts[0].tokens), service.settings.heartbeat_seconds)
            return EventStream(frames, choices.close)
        try:
            ends = await while_connected(request.receive, choices.ends())
        finally:
            choices.close()
        return Response(to_json(writer.choices_body(ends), inf_nan_mode="null"), media_type="application/json")

    return answer


async def _prepare(service: Service, request: Request, job: Callable[..., Result], **arguments: object) -> Result:
    """Runs the job on the request's body in a worker. The job is killed if the client disconnects."""
    generates = job is not preparation.count_tokens
    service.check_queue_limit(generates=generates)
    with service.buffering() as count_bytes:
        data = await read_body(request, service.settings.body_mib, count_bytes)
        with service.preparing(generates=generates):
            return await while_connected(request.receive, service.in_worker(partial(job, data=data, **arguments)))


async def _frames(
    choices: Choices, writer: Writer, prompt_tokens: int, heartbeat_seconds: float
) -> AsyncIterator[bytes]:
    """Sends a heartbeat whenever the client has had no frame for a while, even if tokens are flowing into a buffer."""
    data, has_ended = writer.first_frames(prompt_tokens), False
    while not has_ended:
        yield data
        data = b""
        try:
            async with asyncio.timeout(heartbeat_seconds):
                while not data:
                    events = await choices.events()
                    data = b"".join(frame for choice, event in events for frame in writer.choice_frames(choice, event))
            has_ended = choices.have_ended
        except TimeoutError:
            data = writer.heartbeat()
        except LuceError as error:
            data, has_ended = writer.error_frame(as_api_error(error)), True
    yield data
