"""The HTTP plumbing of every dialect: a size limit on the body, and cancellation when the client disconnects."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from luce.serve.http.errors import ApiError, invalid_body

Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")

_INLINE_JOIN_BYTES = 2**22
# Group 1 captures a lone surrogate's escape. An escaped backslash and a whole pair match only to be skipped.
_LONE_SURROGATES = re.compile(rb"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F]..))")


async def read_body(request: Request, limit_mib: int, on_chunk: Callable[[int], None] | None = None) -> bytes:
    """`on_chunk` is called with the size of each chunk."""
    limit = limit_mib * 2**20
    too_large = ApiError(f"the body is over serve.body_mib={limit_mib} MiB", status=413, code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)
        if size > limit:
            raise too_large
        if on_chunk:
            on_chunk(len(chunk))
    # Joining large bytes releases the GIL, so on a thread it holds up no stream.
    return await asyncio.to_thread(b"".join, chunks) if size > _INLINE_JOIN_BYTES else b"".join(chunks)


def parse_body(body: bytes, schema: type[Body]) -> Body:
    """Parses the body as JSON whatever its Content-Type, because `curl -d` labels JSON as a form."""
    try:
        return schema.model_validate_json(repair_json(body))
    except ValidationError as error:
        raise invalid_body(error) from error


def repair_json(body: bytes) -> bytes:
    """Removes a byte order mark, and replaces lone surrogates."""
    if rb"\ud" in body or rb"\uD" in body:
        # JavaScript clients truncate long text in the middle of an emoji, and then send it back on every turn.
        body = _LONE_SURROGATES.sub(lambda match: rb"\ufffd" if match[1] else match[0], body)
    return body.removeprefix(b"\xef\xbb\xbf")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result:
    """Cancels the work, and raises ClientDisconnect, as soon as the client disconnects."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


class EventStream(StreamingResponse):
    """A streamed response. `on_end` is called however the stream ends."""

    def __init__(
        self, frames: AsyncIterator[bytes], on_end: Callable[[], None], media_type: str = "text/event-stream"
    ) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(frames, media_type=media_type, headers=headers)
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(receive, self.stream_response(send))
        except ClientDisconnect:
            pass
        finally:
            self._on_end()
