"""The routes under /api."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from luce.serve.chat.conversation import Json
from luce.serve.http.endpoint import endpoint
from luce.serve.http.errors import ApiError
from luce.serve.http.transport import parse_body, read_body, while_connected
from luce.serve.model import Model
from luce.serve.ollama import catalog
from luce.serve.ollama.chat_request import ChatBody
from luce.serve.ollama.fields import EmptyRequest, OllamaBody
from luce.serve.ollama.generate_request import GenerateBody
from luce.serve.ollama.reply import ChatWriter, GenerateWriter, OllamaWriter
from luce.serve.pool.pool import ModelPool
from luce.serve.pool.routes import named_model
from luce.serve.pool.served import ModelState

# Clients compare this with the release of Ollama that brought a feature. This release brought log-probabilities.
API_VERSION = "0.12.11"
_BODY_MIB = 1
_NO_EMBEDDINGS = "luce computes no embeddings; use another server for them"
_NO_MANAGEMENT = "luce does not manage models through its API; use `luce models` and serve.models"
_REFUSED = dict.fromkeys(("embed", "embeddings"), _NO_EMBEDDINGS)
_REFUSED |= dict.fromkeys(("create", "copy", "delete", "push"), _NO_MANAGEMENT)

Handler = Callable[[Request], Awaitable[Response]]


class _Named(BaseModel):
    model: str | None = None
    name: str | None = None  # older clients send this in place of `model`


def ollama_routes(pool: ModelPool) -> APIRouter:
    router = APIRouter(prefix="/api")
    router.add_api_route("/chat", _generating(pool, ChatBody, ChatWriter), methods=["POST"])
    router.add_api_route("/generate", _generating(pool, GenerateBody, GenerateWriter), methods=["POST"])
    for route, why in _REFUSED.items():
        router.add_api_route(f"/{route}", _refusing(why), methods=["POST", "DELETE"])

    @router.api_route("/version", methods=["GET", "HEAD"])
    async def api_version() -> Json:
        return {"version": API_VERSION, "luce_version": version("luce")}

    @router.api_route("/tags", methods=["GET", "HEAD"])
    async def tags() -> Json:
        return {"models": list(map(catalog.tag_of, pool.models))}

    @router.get("/ps")
    async def loaded_models() -> Json:
        return {"models": [catalog.process_of(served) for served in pool.models if served.state is ModelState.LOADED]}

    @router.post("/show")
    async def show(request: Request) -> Json:
        served = pool.choose(await _name_in(request))
        await served.service.template_probed()
        return catalog.show(served)

    @router.post("/pull")
    async def pull(request: Request) -> Json:
        """Many programs pull their model before they use it. No request starts a download."""
        named_model(pool, await _name_in(request) or "")
        return {"status": "success"}

    return router


def _generating(pool: ModelPool, schema: type[OllamaBody], writer: Callable[[Model], OllamaWriter]) -> Handler:
    generate = endpoint(pool, schema)

    async def answer(request: Request) -> Response:
        try:
            return await generate(request)
        except EmptyRequest as empty:
            if empty.keep_alive == 0:
                served, done_reason = named_model(pool, empty.model or pool.default.name), "unload"
                await while_connected(request.receive, pool.unload(served))
            else:
                served, done_reason = pool.choose(empty.model), "load"
                await while_connected(request.receive, pool.load(served, empty.keep_alive))
            return JSONResponse(writer(served.service.model).empty_reply(done_reason))

    return answer


def _refusing(why: str) -> Handler:
    async def refuse(request: Request) -> Response:
        raise ApiError(why)

    return refuse


async def _name_in(request: Request) -> str | None:
    body = parse_body(await read_body(request, _BODY_MIB), _Named)
    return body.model or body.name
