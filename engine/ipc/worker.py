"""The engine's process. Its argument is the file descriptor of a socket to the server.

After any Preload it receives a Prepared model and the function that loads it, and answers with Ready.
Then it takes Submit, Rank, Cancel and Stop, and sends a list of updates after every step.
Even an empty list is sent, as a heartbeat.
"""

import os
import socket
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from luce.engine.ipc.messages import (
    Cancel,
    Failed,
    Preload,
    Rank,
    Ranked,
    Ready,
    Report,
    Stop,
    Submit,
    framed,
    read_messages,
)
from luce.engine.ipc.pixels import PixelReceiver
from luce.engine.scheduling.relevance import Rankings
from luce.engine.startup.loading import EngineLoader, Prepared
from luce.errors import LuceError
from luce.heap import freeze_heap
from luce.progress import lossy_stderr

_REPORT_SECONDS = 1.0


def main(descriptor: int) -> None:
    server = socket.socket(fileno=descriptor)
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(server, inbox), daemon=True).start()
    with lossy_stderr(), suppress(ConnectionError):
        try:
            _Worker(server, inbox).run()
        except (LuceError, OSError) as error:
            server.sendall(framed(Failed(str(error))))


def _listen(server: socket.socket, inbox: SimpleQueue[Any]) -> None:
    """Queues messages. It exits the process, even in mid-step, when the socket closes, however the server died."""
    try:
        for message in read_messages(server.makefile("rb")):
            inbox.put(message)
    finally:
        os._exit(0)


class _Worker:
    def __init__(self, server: socket.socket, inbox: SimpleQueue[Any]) -> None:
        self._server, self._inbox = server, inbox
        prepared: Prepared
        load: EngineLoader
        while isinstance(message := inbox.get(), Preload):
            message.function()
        prepared, load = message
        self._runner, self._scheduler, plan = load(prepared)
        self._idle_seconds = prepared.config.prefix_cache.idle_seconds
        self._pixels = PixelReceiver(prepared.config)
        self._reported_at = 0.0
        freeze_heap()
        self._send(Ready(plan))

    def run(self) -> None:
        scheduler, rankings = self._scheduler, self._scheduler.rankings
        while True:
            while not (scheduler.busy and self._inbox.empty()):
                match self._inbox.get() if scheduler.busy else self._await_message():
                    case Submit(key, request):
                        scheduler.submit(key, self._pixels.restored(request))
                    case Rank(key, text, question) if rankings:
                        rankings.submit(key, text, question)
                    case Cancel(key):
                        scheduler.cancel(key)
                        if rankings:
                            rankings.cancel(key)
                    case Stop():
                        self._save(until_interrupted=False)
                        return
            self._send(list(map(tuple, scheduler.step())))  # plain tuples pickle several times faster
            if rankings and rankings.done:
                self._send_rankings(rankings)
            if monotonic() - self._reported_at > _REPORT_SECONDS:
                self._report()

    def _send_rankings(self, rankings: Rankings) -> None:
        """The server's requests have integer keys. Any other ranking is KVFlash's, and stays in the engine."""
        for key in [key for key in rankings.done if isinstance(key, int)]:
            answer = rankings.done.pop(key)
            self._send(Ranked(key, str(answer) if isinstance(answer, LuceError) else answer))

    def _await_message(self) -> Any:
        """Waits for a message. After `prefix_cache.idle_seconds` without one, it saves the prefix cache."""
        if self._inbox.empty():
            self._report()
        with suppress(Empty):
            return self._inbox.get(timeout=self._idle_seconds)
        self._save(until_interrupted=True)
        self._report()
        return self._inbox.get()

    def _save(self, *, until_interrupted: bool) -> None:
        for _ in self._scheduler.prefixes.save() if self._scheduler.prefixes else ():
            if until_interrupted and not self._inbox.empty():
                return

    def _report(self) -> None:
        pages, prefixes = self._runner.pages, self._scheduler.prefixes
        cache = prefixes.report() if prefixes else None
        self._send(Report(pages.used, self._scheduler.preemptions, cache))
        self._reported_at = monotonic()

    def _send(self, message: object) -> None:
        self._server.sendall(framed(message))


if __name__ == "__main__":
    main(int(sys.argv[1]))
