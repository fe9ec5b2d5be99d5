"""POST /markdown, through which the page renders replies. Its workers are apart from those that prepare prompts."""

import asyncio
from functools import partial

from fastapi import APIRouter, Request, Response

from luce.conf.schema.serve import ServeConfig
from luce.serve.http.errors import ApiError
from luce.serve.http.transport import read_body, while_connected
from luce.serve.monitoring.request_log import log_entry
from luce.serve.status.markdown import MarkdownRenderer, rendered_json
from luce.serve.workers.pool import WorkerPool

MAX_TEXT_MIB = 1
# A page sends one request at a time.
MAX_IN_FLIGHT = 32


def markdown_routes(settings: ServeConfig) -> APIRouter:
    """The workers start with the first request, and exit with the server."""
    router, workers = APIRouter(), WorkerPool(settings, MarkdownRenderer)
    in_flight = asyncio.Semaphore(MAX_IN_FLIGHT)

    @router.post("/markdown")
    async def markdown(request: Request) -> Response:
        if in_flight.locked():
            message = f"{MAX_IN_FLIGHT} texts are being rendered already; try again shortly"
            raise ApiError(message, status=429, code="rate_limit_exceeded", headers={"Retry-After": "2"})
        async with in_flight:
            data = await _read_text(request)
            job = partial(rendered_json, data=data, is_partial="partial" in request.query_params)
            body = await while_connected(request.receive, workers.run(job))
        log_entry(request.scope).is_quiet = True
        return Response(body, media_type="application/json")

    return router


async def _read_text(request: Request) -> bytes:
    try:
        return await read_body(request, MAX_TEXT_MIB)
    except ApiError as error:  # its message blames serve.body_mib
        raise ApiError(f"the Markdown is over {MAX_TEXT_MIB} MiB", status=error.status, code=error.code) from error
