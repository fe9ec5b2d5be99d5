"""The FastAPI application: its routes, their access checks, and error responses in each client's format."""

from http import HTTPStatus

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from luce.errors import LuceError
from luce.serve.anthropic import reply as anthropic
from luce.serve.chat.conversation import Json
from luce.serve.http.base_urls import BaseUrls, base_url_advice
from luce.serve.http.cors import Cors
from luce.serve.http.errors import ApiError, as_api_error, internal_error
from luce.serve.http.guards import require_key, require_own_site
from luce.serve.http.routes import api_routes
from luce.serve.llama_cpp.routes import llama_cpp_routes
from luce.serve.monitoring.request_log import RequestLog, log_entry
from luce.serve.monitoring.routes import health_routes, report_routes
from luce.serve.ollama import reply as ollama
from luce.serve.ollama.routes import ollama_routes
from luce.serve.openai import completion_reply as openai
from luce.serve.pool.pool import ModelPool
from luce.serve.pool.routes import pool_routes
from luce.serve.status.page import page_routes
from luce.serve.status.rendering import markdown_routes


def create_app(pool: ModelPool) -> FastAPI:
    settings = pool.settings

    async def check_site(request: Request) -> None:
        require_own_site(request, settings)

    async def check_key(request: Request) -> None:
        if settings.api_key:
            require_key(request, settings.api_key)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_site)])
    app.add_middleware(Cors, settings=settings)
    if settings.log_requests:
        app.add_middleware(RequestLog, names_models=len(pool.models) > 1)
    app.add_middleware(BaseUrls)
    app.include_router(page_routes())
    app.include_router(markdown_routes(settings), dependencies=[Depends(check_key)])
    app.include_router(health_routes(pool))
    for routes in (api_routes, ollama_routes, llama_cpp_routes, pool_routes, report_routes):
        app.include_router(routes(pool), dependencies=[Depends(check_key)])

    def error_response(request: Request, error: ApiError) -> Response:
        entry = log_entry(request.scope)
        entry.error = str(error)
        (entry.served or pool.default).service.metrics.errors.labels(error.status).inc()
        return JSONResponse(_error_object(request, error), error.status, error.headers)

    @app.exception_handler(LuceError)
    async def on_luce_error(request: Request, error: LuceError) -> Response:
        return error_response(request, as_api_error(error))

    @app.exception_handler(HTTPException)
    async def on_unknown_route(request: Request, error: HTTPException) -> Response:
        try:
            require_own_site(request, settings)  # a refused CORS preflight matches no route
        except ApiError as refusal:
            return error_response(request, refusal)
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        message += f"; {base_url_advice(request)}" if error.status_code == HTTPStatus.NOT_FOUND else ""
        return error_response(request, ApiError(message, status=error.status_code, headers=error.headers))

    @app.exception_handler(ClientDisconnect)
    async def on_disconnect(_: Request, __: ClientDisconnect) -> Response:
        return Response(status_code=499)

    @app.exception_handler(Exception)
    async def on_internal_error(request: Request, _: Exception) -> Response:
        return error_response(request, internal_error())

    return app


def _error_object(request: Request, error: ApiError) -> Json:
    if request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers:
        return anthropic.error_object(error)
    return ollama.error_object(error) if request.scope["path"].startswith("/api/") else openai.error_object(error)
