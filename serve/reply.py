"""One request on its way through the engine, as the events that every dialect translates."""

import asyncio
from collections.abc import AsyncIterator

from luce.engine.process import Engine, EngineDown
from luce.engine.requests import Update
from luce.serve.events import End, Event, Heartbeat, Text, Transcriber
from luce.serve.model import Model, Options


class Reply:
    """Submits the request at once. Whoever makes one must `close` it."""

    def __init__(
        self, model: Model, engine: Engine, prompt: list[int], options: Options, *, heartbeat_seconds: float
    ) -> None:
        request = model.request(prompt, options, engine.plan.request_context)
        self._engine, self._heartbeat_seconds = engine, heartbeat_seconds
        self._transcriber = Transcriber(model.tokenizer, len(prompt), options.stops)
        self._events: asyncio.Queue[Event | EngineDown] = asyncio.Queue()
        self._key = engine.submit(request, self._receive)

    def close(self) -> None:
        self._engine.cancel(self._key)

    async def events(self) -> AsyncIterator[Event]:
        """Ends with an End, or raises EngineDown."""
        while True:
            try:
                async with asyncio.timeout(self._heartbeat_seconds):
                    event = await self._events.get()
            except TimeoutError:
                event = Heartbeat()
            if isinstance(event, EngineDown):
                raise event
            yield event
            if isinstance(event, End):
                return

    async def folded(self) -> tuple[str, End]:
        events = [event async for event in self.events()]
        assert isinstance(events[-1], End)
        return "".join(event.text for event in events if isinstance(event, Text)), events[-1]

    def _receive(self, update: Update | EngineDown) -> None:
        """Reads tokens as they arrive, so a stop string frees the engine even if the client is slow to read."""
        if isinstance(update, EngineDown):
            self._events.put_nowait(update)
            return
        for event in self._transcriber.feed(update):
            self._events.put_nowait(event)
            if isinstance(event, End):
                self.close()
