"""Serves the page's files. They hold no data, so they need no key."""

from importlib.resources import files

from fastapi import APIRouter, Response

_FILES = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    "/status.js": ("status.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    router = APIRouter()

    def add(path: str, content: bytes, media_type: str) -> None:
        @router.api_route(path, methods=["GET", "HEAD"])
        async def file() -> Response:
            return Response(content, headers=_HEADERS, media_type=media_type)

    for path, (name, media_type) in _FILES.items():
        add(path, files("luce.serve.status").joinpath(name).read_bytes(), media_type)
    return router
