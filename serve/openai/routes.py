"""The routes under /v1. A request is checked, rendered and counted before any header is sent."""

import asyncio
import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from luce.conf.schema import ServeConfig
from luce.engine.process import Engine
from luce.serve.model import Model
from luce.serve.openai.replies import ChatWriter, CompletionWriter, Json
from luce.serve.openai.requests import Body, ChatBody, CompletionBody
from luce.serve.reply import Reply
from luce.serve.transport import EventStream, read_body, while_connected


def openai_routes(model: Model, engine: Engine, settings: ServeConfig) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())

    async def answer(request: Request, body: Body, prompt: list[int], writer: type[CompletionWriter]) -> Response:
        reply = Reply(model, engine, prompt, body.options(), heartbeat_seconds=settings.heartbeat_seconds)
        if body.stream:
            include_usage = bool(body.stream_options and body.stream_options.include_usage)
            return EventStream(writer(model, reply).frames(include_usage=include_usage), reply.close)
        try:
            return JSONResponse(await while_connected(request.receive, writer(model, reply).whole()))
        finally:
            reply.close()

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatBody, settings.body_mib)
        body.refuse_unsupported()
        messages = [message.for_template() for message in body.messages]
        prompt = await asyncio.to_thread(model.chat_prompt, messages, body.chat_template_kwargs or {})
        return await answer(request, body, prompt, ChatWriter)

    @router.post("/completions")
    async def completion(request: Request) -> Response:
        body = await read_body(request, CompletionBody, settings.body_mib)
        body.refuse_unsupported()
        prompt = await asyncio.to_thread(model.raw_prompt, body.one_prompt())
        return await answer(request, body, prompt, CompletionWriter)

    @router.get("/models")
    async def models() -> Json:
        context = engine.plan.request_context
        entry = {"id": model.name, "object": "model", "created": started, "owned_by": "luce"}
        facts = {"context_length": context, "max_model_len": context, "synthetic_weights": model.synthetic}
        return {"object": "list", "data": [entry | facts]}

    return router
