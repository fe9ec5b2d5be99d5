"""The routes that load and unload a model by hand. They have the paths and the bodies of llama.cpp's router."""

from fastapi import APIRouter, Request
from pydantic import BaseModel

from luce.errors import unknown
from luce.serve.chat.conversation import Json
from luce.serve.http.errors import ApiError
from luce.serve.http.transport import parse_body, read_body, while_connected
from luce.serve.monitoring.props import model_status
from luce.serve.pool.pool import ModelPool
from luce.serve.pool.served import ServedModel

_BODY_MIB = 1


class _Body(BaseModel, allow_inf_nan=False):
    model: str | None = None
    keep_alive: float | None = None


def pool_routes(pool: ModelPool) -> APIRouter:
    router = APIRouter(prefix="/v1/models")

    @router.post("/load")
    async def load(request: Request) -> Json:
        body = await _body_of(request)
        served = pool.default if body.model is None else named_model(pool, body.model)
        await while_connected(request.receive, pool.load(served, body.keep_alive))
        return _success([served])

    @router.post("/unload")
    async def unload(request: Request) -> Json:
        """Without a name it unloads every model."""
        body = await _body_of(request)
        models = pool.models if body.model is None else [named_model(pool, body.model)]
        await while_connected(request.receive, pool.unload(*models))
        return _success(models)

    return router


async def _body_of(request: Request) -> _Body:
    return parse_body(await read_body(request, _BODY_MIB) or b"{}", _Body)


def named_model(pool: ModelPool, name: str) -> ServedModel:
    """A mistyped name must not load or unload the default model."""
    if served := pool.find(name):
        return served
    message = str(unknown("model", name[:200], [served.name for served in pool.models]))
    raise ApiError(message, status=404, param="model", code="model_not_found")


def _success(models: list[ServedModel]) -> Json:
    return {"success": True, "models": [{"id": served.name} | model_status(served) for served in models]}
