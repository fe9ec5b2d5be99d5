"""The process that forks the workers. Its argument is the file descriptor of a socket to the server.

It holds the workers' state, such as a tokenizer, so a killed worker is replaced in milliseconds.
It has one thread and runs no job, so it is always safe to fork, which the server is not.
"""

import gc
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress

from luce.serve.workers.messages import COMMAND, Command
from luce.serve.workers.worker import run_jobs


def main(descriptor: int) -> None:
    try:
        with suppress(ConnectionError):
            _obey(socket.socket(fileno=descriptor))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        # This process leads a group of its own. No worker outlives the server, however the server died.
        os.killpg(os.getpid(), signal.SIGKILL)


def _obey(server: socket.socket) -> None:
    state: object = None
    pids: dict[int, int] = {}
    while True:
        message, descriptors, _, _ = socket.recv_fds(server, COMMAND.size, 1)
        if not message:
            return
        command, number = COMMAND.unpack(message)
        match command:
            case Command.LOAD:
                with os.fdopen(descriptors[0], "rb") as file:
                    state = pickle.load(file)()
                gc.freeze()  # otherwise a worker's garbage collector would write to the pages that it shares
            case Command.FORK:
                with socket.socket(fileno=descriptors[0]) as connection:
                    pids[number] = _fork(server, connection, state)
            case Command.KILL:
                # A worker is reaped only here, so its pid cannot be reused while the server still refers to it.
                os.kill(pids[number], signal.SIGKILL)
                os.waitpid(pids.pop(number), 0)


def _fork(server: socket.socket, connection: socket.socket, state: object) -> int:
    if pid := os.fork():
        return pid
    try:
        server.close()
        run_jobs(connection, state)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
