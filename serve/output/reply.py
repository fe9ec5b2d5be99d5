"""Runs one request on the engine process, and buffers its events for the HTTP handler."""

import asyncio
import traceback
from collections.abc import Callable
from dataclasses import replace

from luce.engine.ipc.process import Engine, EngineDown
from luce.engine.scheduling.requests import Update
from luce.errors import LuceError
from luce.serve.http.errors import internal_error
from luce.serve.monitoring.metrics import RequestMeter
from luce.serve.output.events import End, Event
from luce.serve.output.generation import Generation


class Reply:
    """The constructor submits the request. The caller must `close` the reply."""

    def __init__(
        self, engine: Engine, generation: Generation, meter: RequestMeter, on_close: Callable[["Reply"], None]
    ) -> None:
        self._engine, self._generation, self.meter, self._on_close = engine, generation, meter, on_close
        self._events: list[Event] = []
        self._error: LuceError | None = None
        self._has_output = asyncio.Event()
        self._key = self._submit()
        self.has_begun = False
        # This is called after each update, for a caller that waits for several replies.
        self.on_update: Callable[[], None] | None = None

    def close(self) -> None:
        self._release("cancelled")

    async def events(self) -> list[Event]:
        """Waits for an event, and returns all that are buffered. A reply ends with an End, or else this raises."""
        await self._has_output.wait()
        return self.take_events()

    def take_events(self) -> list[Event]:
        """Returns the events that are buffered, if any."""
        if self._error and not self._events:
            raise self._error
        if not self._error:
            self._has_output.clear()
        events, self._events = self._events, []
        return events

    async def end(self) -> End:
        while not isinstance(last := (await self.events())[-1], End):
            pass
        return last

    def _receive(self, update: Update | EngineDown) -> None:
        """Parses tokens as they arrive, so that a stop string frees the engine even if the client reads slowly."""
        try:
            if isinstance(update, EngineDown):
                raise update
            self._advance(update)
        except LuceError as error:
            self._error = error
        except Exception:  # an exception that escaped this callback would end every other reply too
            traceback.print_exc()
            self._error = internal_error()
        if self._error:
            self._release("error")
        if self._events or self._error:
            self._has_output.set()
        if self.on_update:
            self.on_update()

    def _advance(self, update: Update) -> None:
        generation, request = self._generation, self._generation.request
        self.has_begun = True
        events = generation.feed(update)
        self._events += events
        self.meter.advance(generation.timings)
        if events and isinstance(end := events[-1], End):
            self._release(end.finish_reason)
        elif generation.request is not request:
            replaced, self._key = self._key, self._submit(replaces=self._key)
            self._engine.cancel(replaced)

    def _submit(self, replaces: int | None = None) -> int:
        """A request keeps its slot when it finishes, because only this process knows whether a continuation follows."""
        request = replace(self._generation.request, keeps_slot=True, replaces=replaces)
        return self._engine.submit(request, self._receive)

    def _release(self, outcome: str) -> None:
        self._engine.cancel(self._key)
        self.meter.finish(outcome)
        self._on_close(self)
