"""Runs the replies of one request: `n` choices for each of its prompts."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from luce.serve.chat.prompts import Prompt
from luce.serve.http.admission import Service
from luce.serve.model import Options
from luce.serve.output.events import End, Event
from luce.serve.output.reply import Reply


class Choices:
    """The constructor submits the first choice. The caller must `close` the choices.

    The others start once the first has been prefilled, so that they find its prompt in the prefix cache.
    They take only free slots, so that other requests never queue behind more than one batch of them.
    """

    def __init__(self, service: Service, prompts: Sequence[Prompt], options: Options) -> None:
        self._service, self._options = service, options
        self._pending = deque(enumerate(product(prompts, range(options.choices))))
        self._running: dict[int, Reply] = {}
        self._ends: dict[int, End] = {}
        self._has_update = asyncio.Event()
        self._first = self._start_next(is_admitted=False)
        self.meter = self._first.meter

    @property
    def have_ended(self) -> bool:
        return not self._running and not self._pending

    def close(self) -> None:
        for reply in self._running.values():
            reply.close()

    async def events(self) -> list[tuple[int, Event]]:
        """Waits for an event, and returns all that are buffered, each with the index of its choice."""
        while True:
            self._has_update.clear()
            self._start_more()
            if events := [(index, event) for index, reply in self._running.items() for event in reply.take_events()]:
                break
            await self._has_update.wait()
        for index, event in events:
            if isinstance(event, End):
                self._ends[index] = event
                del self._running[index]
        return events

    async def ends(self) -> list[End]:
        while not self.have_ended:
            await self.events()
        return [self._ends[index] for index in range(len(self._ends))]

    def _start_more(self) -> None:
        service = self._service
        while self._pending and self._first.has_begun:
            if self._running and service.in_flight >= service.settings.max_running:
                return
            self._start_next(is_admitted=True)

    def _start_next(self, *, is_admitted: bool) -> Reply:
        index, (prompt, choice) = self._pending.popleft()
        reply = self._service.start(prompt, replace(self._options, choice=choice), is_admitted=is_admitted)
        reply.on_update, self._running[index] = self._has_update.set, reply
        return reply
