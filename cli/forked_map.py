"""Maps a function over its arguments in forked worker processes, which end with the command."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Argument = TypeVar("Argument")
Result = TypeVar("Result")


@contextmanager
def forked_map(
    function: Callable[[Argument], Result], arguments: Iterable[Argument], workers: int
) -> Iterator[Iterator[Result]]:
    """Yields the results in order. With fewer than two workers, or outside Linux, this process computes them."""
    if workers < 2 or sys.platform != "linux":
        yield map(function, arguments)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker)
    try:
        yield pool.map(function, arguments)
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # A job such as planning makes a great many small objects, which the collector would scan again and again.
    gc.freeze()
    gc.set_threshold(100_000)


def _exit_with_parent() -> None:
    """A worker whose parent was killed would otherwise wait for its next job for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
