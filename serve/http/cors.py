"""Cross-origin resource sharing, for the web pages that `serve.cors_origins` names."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from luce.conf.schema.serve import ServeConfig

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Cors:
    """Any other page's request passes through with no CORS header, and `require_own_site` refuses it."""

    def __init__(self, app: ASGIApp, settings: ServeConfig) -> None:
        self._app, self._settings = app, settings
        self._with_cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        app = self._with_cors if origin and is_cors_origin(origin, self._settings) else self._app
        await app(scope, receive, send)


def is_cors_origin(origin: str, settings: ServeConfig) -> bool:
    """An entry may be a page's whole address, as it is copied from a browser. Without a scheme it allows any."""
    scheme, _, site = origin.lower().rpartition("://")
    for entry in (entry.strip("\"' ").lower() for entry in settings.cors_origins):
        entry_scheme, _, address = entry.partition("://") if "://" in entry else (scheme, "", entry)
        entry_site = address.partition("/")[0].removesuffix(_DEFAULT_PORTS.get(entry_scheme, ""))
        if entry == "*" or (entry_scheme, entry_site) == (scheme, site):
            return True
    return False
