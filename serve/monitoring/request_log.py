"""Logs one line for each request, with its status and, if it reached the engine, its token counts and speeds."""

from dataclasses import dataclass
from http import HTTPStatus
from time import perf_counter
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from luce.progress import notice
from luce.serve.monitoring.metrics import RequestMeter
from luce.serve.pool.served import ServedModel

# Health checks, Prometheus and the status page ask for these every few seconds, which would drown the other lines.
_POLLED = ("/health", "/metrics", "/props")
_SCOPE_KEY = "luce.log_entry"
_MAX_CHARACTERS = 200


@dataclass
class LogEntry:
    """A request's handlers fill this in."""

    # An exception that escapes the handlers gets this status from the outermost middleware.
    status: int = HTTPStatus.INTERNAL_SERVER_ERROR.value
    meter: RequestMeter | None = None
    error: str | None = None
    served: ServedModel | None = None
    # The page's own requests set this when they succeed.
    is_quiet: bool = False
    image_tokens: int = 0


def log_entry(scope: Scope) -> LogEntry:
    entry: LogEntry = scope.setdefault(_SCOPE_KEY, LogEntry())
    return entry


class RequestLog:
    """This ASGI middleware logs a request when its response has ended, so that a stream's line has its totals."""

    def __init__(self, app: ASGIApp, *, names_models: bool = False) -> None:
        self._app, self._names_models = app, names_models

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry, began = log_entry(scope), perf_counter()

        async def send_noting_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_noting_status)
        finally:
            if scope["type"] == "http" and scope["path"] not in _POLLED and not entry.is_quiet:
                model = f"{entry.served.name}: " if entry.served and self._names_models else ""
                notice(model + _line(scope, entry, perf_counter() - began))


def _line(scope: Scope, entry: LogEntry, seconds: float) -> str:
    # The path and an error's message hold a client's text, which must not add a line or control the terminal.
    path = quote(scope["path"][:_MAX_CHARACTERS], errors="replace")
    line = f"{scope['method']} {path} {entry.status} in {seconds:.2f} s"
    if entry.meter:
        return f"{line}: {_work(entry.meter, entry.image_tokens)}"
    if entry.error:
        return f"{line}: {''.join(each if each.isprintable() else ' ' for each in entry.error[:_MAX_CHARACTERS])}"
    return line


def _work(meter: RequestMeter, image_tokens: int) -> str:
    timings = meter.timings
    parts = [
        f"prompt {timings.cache_n + timings.prompt_n} tokens ({timings.cache_n} cached)",
        f"prefill {timings.prompt_per_second:.0f} tok/s",
        f"generated {timings.predicted_n} tokens",
        f"decode {timings.predicted_per_second:.1f} tok/s",
    ]
    if image_tokens:
        parts.insert(1, f"images {image_tokens} tokens")
    if timings.draft_n:
        parts.append(f"accepted {timings.draft_n_accepted} of {timings.draft_n} draft tokens")
    return ", ".join([*parts, f"finish {meter.finish_reason}"])
