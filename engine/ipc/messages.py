"""The messages between the server and its engine process. They are pickled, over a socket pair that only those hold."""

import asyncio
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from struct import Struct
from typing import Any

from luce.engine.prefixes.cache import CacheReport
from luce.engine.scheduling.relevance import Ranking
from luce.engine.scheduling.requests import Request
from luce.engine.startup.memory import MemoryPlan

LENGTH = Struct("=I")


@dataclass(frozen=True)
class Preload:
    """Has a new process call a function, which imports what loading a model will need."""

    function: Callable[[], object]


@dataclass(frozen=True)
class Submit:
    key: int
    request: Request


@dataclass(frozen=True)
class Rank:
    """Asks the scorer to rank a text. The reply is a Ranked, and a Cancel with the same key withdraws the request."""

    key: int
    text: str
    question: str


@dataclass(frozen=True)
class Ranked:
    key: int
    answer: Ranking | str  # a string says why the ranking failed


@dataclass(frozen=True)
class Cancel:
    key: int


@dataclass(frozen=True)
class Stop:
    """Asks the engine to save its prefixes and to exit."""


@dataclass(frozen=True)
class Report:
    """The engine's statistics. Its counters restart with each process."""

    pages_in_use: int = 0
    preemptions: int = 0
    prefixes: CacheReport | None = None


@dataclass(frozen=True)
class Ready:
    plan: MemoryPlan


@dataclass(frozen=True)
class Failed:
    """The engine sends this before it exits on an error."""

    reason: str


def framed(message: object) -> bytes:
    """Returns the pickled message, after its length."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


async def read_framed(reader: asyncio.StreamReader) -> Any:
    """Raises EOFError if the other process has ended."""
    try:
        size = LENGTH.unpack(await reader.readexactly(LENGTH.size))[0]
        return pickle.loads(await reader.readexactly(size))
    except ConnectionError as error:
        raise EOFError from error
