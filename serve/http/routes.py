"""The routes under /v1."""

import time
from datetime import UTC, datetime

from fastapi import APIRouter, Request

from luce.serve.anthropic.request import MessagesBody
from luce.serve.chat.conversation import Json
from luce.serve.http import preparation
from luce.serve.http.dialect import DialectBody
from luce.serve.http.endpoint import endpoint, run_job
from luce.serve.monitoring.props import model_status
from luce.serve.openai.chat_request import ChatBody
from luce.serve.openai.completion_request import CompletionBody
from luce.serve.openai.responses_request import ResponsesBody
from luce.serve.pool.pool import ModelPool
from luce.serve.pool.served import ServedModel

_DIALECTS: dict[str, type[DialectBody]] = {
    "/chat/completions": ChatBody,
    "/completions": CompletionBody,
    "/responses": ResponsesBody,
    "/messages": MessagesBody,
}


def api_routes(pool: ModelPool) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())
    for path, schema in _DIALECTS.items():
        router.add_api_route(path, endpoint(pool, schema), methods=["POST"])

    @router.post("/messages/count_tokens")
    async def count_tokens(request: Request) -> Json:
        return {"input_tokens": await run_job(pool, request, preparation.count_tokens, schema=MessagesBody)}

    @router.post("/responses/input_tokens")
    async def input_tokens(request: Request) -> Json:
        count = await run_job(pool, request, preparation.count_tokens, schema=ResponsesBody)
        return {"object": "response.input_tokens", "input_tokens": count}

    @router.get("/models/{name:path}")
    async def model(name: str) -> Json:
        return _model_object(pool.choose(name), started)

    @router.get("/models")
    async def models(client_version: str | None = None) -> Json:
        # Codex asks for a catalogue in its own format. An entry would replace its instructions, so the list is empty.
        catalogue: Json = {} if client_version is None else {"models": []}
        page = {"has_more": False, "first_id": pool.models[0].name, "last_id": pool.models[-1].name}
        return {"object": "list", "data": [_model_object(served, started) for served in pool.models]} | page | catalogue

    return router


def _model_object(served: ServedModel, created: int) -> Json:
    """The object has both OpenAI's fields and Anthropic's."""
    created_at = datetime.fromtimestamp(created, UTC).isoformat()
    return {
        **{"id": served.name, "object": "model", "created": created, "owned_by": "luce"},
        **{"type": "model", "display_name": served.name, "created_at": created_at, "lifecycle": "active"},
        **dict.fromkeys(("max_model_len", "max_input_tokens"), served.context),
        **model_status(served),
    }
