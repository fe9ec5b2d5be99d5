"""Serves the page's files. They hold no data, so they need no key."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request, Response

from luce.serve.monitoring.request_log import log_entry

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Markup that got past the sanitizer could still run no script, and load nothing from another host.
    # Attached images are data URLs, which reach no host.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    router = APIRouter()

    def add(path: str, content: bytes, media_type: str) -> None:
        @router.api_route(path, methods=["GET", "HEAD"])
        async def file(request: Request) -> Response:
            log_entry(request.scope).is_quiet = True
            return Response(content, headers=_HEADERS, media_type=media_type)

    for entry in files("luce.serve.status").joinpath("static").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(entry.name).suffix):
            add("/" if entry.name == "index.html" else f"/{entry.name}", entry.read_bytes(), media_type)
    return router
