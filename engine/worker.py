"""The engine's process. Its argument is the socket on which it gets a Prepared model, then Submit and Cancel.

It answers with Ready, then with a list of updates after every step, even an empty one, which shows it is alive.
"""

import os
import pickle
import socket
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from luce.engine.loading import Prepared, load_runner, open_scheduler
from luce.engine.messages import LENGTH, Cancel, Failed, Ready, Submit, framed
from luce.errors import LuceError
from luce.models.gguf_file import ModelFile


def main(descriptor: int) -> None:
    server = socket.socket(fileno=descriptor)
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(server, inbox), daemon=True).start()
    with suppress(ConnectionError):
        try:
            _work(server, inbox)
        except (LuceError, OSError) as error:
            server.sendall(framed(Failed(str(error))))


def _listen(server: socket.socket, inbox: SimpleQueue[Any]) -> None:
    """Ends the process when the server's end closes, as it does however the server dies, even in mid-step."""
    try:
        stream = server.makefile("rb")
        while prefix := stream.read(LENGTH.size):
            inbox.put(pickle.loads(stream.read(*LENGTH.unpack(prefix))))
    finally:
        os._exit(0)


def _work(server: socket.socket, inbox: SimpleQueue[Any]) -> None:
    prepared: Prepared = inbox.get()
    runner, plan = load_runner(prepared.build, prepared.config, ModelFile(prepared.weights))
    scheduler = open_scheduler(runner, prepared.config)
    server.sendall(framed(Ready(plan)))
    while True:
        while not (scheduler.busy and inbox.empty()):
            match inbox.get():
                case Submit(key, request):
                    scheduler.submit(key, request)
                case Cancel(key):
                    scheduler.cancel(key)
        server.sendall(framed(list(map(tuple, scheduler.step()))))  # plain tuples pickle several times faster


if __name__ == "__main__":
    main(int(sys.argv[1]))
