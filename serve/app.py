"""The application: each dialect's routes behind the API key, /health, and errors in the client's shape."""

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from luce.conf.schema import ServeConfig
from luce.engine.process import Engine, EngineDown
from luce.errors import LuceError
from luce.serve.errors import ApiError, as_api_error
from luce.serve.model import Model
from luce.serve.openai.replies import error_object
from luce.serve.openai.routes import openai_routes
from luce.serve.transport import require_key


def create_app(model: Model, engine: Engine, settings: ServeConfig) -> FastAPI:
    app = FastAPI(openapi_url=None)

    async def check_key(request: Request) -> None:
        if settings.api_key:
            require_key(request, settings.api_key)

    app.include_router(openai_routes(model, engine, settings), dependencies=[Depends(check_key)])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        try:
            context = engine.plan.request_context
        except EngineDown as error:
            return JSONResponse({"status": "unavailable", "reason": str(error)}, 503)
        return JSONResponse({"status": "ok", "context_length": context, "synthetic_weights": model.synthetic})

    @app.exception_handler(LuceError)
    async def refused(_: Request, error: LuceError) -> Response:
        return _error_response(as_api_error(error))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        return _error_response(ApiError(message, status=error.status_code, headers=error.headers))

    @app.exception_handler(ClientDisconnect)
    async def gone(_: Request, __: ClientDisconnect) -> Response:
        return Response(status_code=499)

    @app.exception_handler(Exception)
    async def broken(_: Request, error: Exception) -> Response:
        return _error_response(ApiError("luce failed; the server's log has the traceback", status=500))

    return app


def _error_response(error: ApiError) -> Response:
    return JSONResponse(error_object(error), error.status, error.headers)
