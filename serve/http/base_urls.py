"""Maps a request's path to its route, however the client's base URL was spelt."""

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

# A route comes before any that it ends with.
_API_ROUTES = (
    "chat/completions",
    "completions",
    "responses/input_tokens",
    "responses",
    "messages/count_tokens",
    "messages",
    "models",
)
_ROUTES = {route: f"/v1/{route}" for route in _API_ROUTES}
_ROUTES |= {route: f"/{route}" for route in ("health", "props", "metrics", "infill", "tokenize", "detokenize")}
_ROUTES |= {f"api/{route}": f"/api/{route}" for route in ("chat", "generate", "tags", "show", "ps", "version")}
# A base URL may have another provider's prefix, a second `v1`, or a whole route that was pasted into it.
_BASE_SEGMENTS = frozenset({"v1", "api", "openai", "anthropic", "chat", "completions", "responses", "messages"})


class BaseUrls:
    """This ASGI middleware rewrites the path. A redirect would not do, since many clients follow none for a POST."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["path"] = _route_of(scope["path"])
        await self._app(scope, receive, send)


def base_url_advice(request: Request) -> str:
    root = str(request.base_url).removesuffix("/")
    routes = ", ".join(f"/v1/{route}" for route in _API_ROUTES if "_tokens" not in route)
    bases = f"{root}/v1 for OpenAI's clients and {root} for Anthropic's and Ollama's"
    return f"the base URL is {bases}, and the routes are {routes}"


def _route_of(path: str) -> str:
    segments = path.lower().replace("/", " ").split()
    for route, canonical in _ROUTES.items():
        tail = route.split("/")
        if segments[-len(tail) :] == tail and _BASE_SEGMENTS.issuperset(segments[: -len(tail)]):
            return canonical
    return f"/v1{path}" if path.startswith("/models/") else path
