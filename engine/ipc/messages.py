"""The messages between the server and its engine process. They are pickled, over a socket pair that only those hold."""

import asyncio
import mmap
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import BufferedIOBase
from struct import Struct
from typing import Any

from luce.engine.prefixes.cache import CacheReport
from luce.engine.scheduling.relevance import Ranking
from luce.engine.scheduling.requests import Request
from luce.engine.startup.memory import MemoryPlan

LENGTH = Struct("=I")
# Added to the length of a frame that holds an array's bytes.
_OUT_OF_BAND = 2**31
_MIN_OUT_OF_BAND_BYTES = 2**16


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


def frames(message: object) -> list[bytes | memoryview]:
    """Returns the pieces to send for a message that may hold large arrays, such as an image's pixels.

    Each such array is an out-of-band buffer of the pickle, in a frame of its own before it, and so is never copied.
    One copy of a large image takes as long as a decode step, during which no stream would advance.
    """
    pieces: list[bytes | memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if len(data := buffer.raw()) < _MIN_OUT_OF_BAND_BYTES:
            return True
        pieces.extend((LENGTH.pack(_OUT_OF_BAND + len(data)), data))
        return False

    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=is_in_band)
    return [*pieces, LENGTH.pack(len(body)) + body]


async def read_framed(reader: asyncio.StreamReader) -> Any:
    """Raises EOFError if the other process has ended."""
    buffers = []
    try:
        while (size := LENGTH.unpack(await reader.readexactly(LENGTH.size))[0]) >= _OUT_OF_BAND:
            buffers.append(rest := _new_buffer(size))
            while rest:
                if not (data := await reader.read(len(rest))):
                    raise EOFError
                rest[: len(data)], rest = data, rest[len(data) :]
        return pickle.loads(await reader.readexactly(size), buffers=buffers)
    except ConnectionError as error:
        raise EOFError from error


def read_messages(stream: BufferedIOBase) -> Iterator[Any]:
    """Yields messages from a blocking stream until the other process has ended."""
    buffers = []
    while prefix := stream.read(LENGTH.size):
        (size,) = LENGTH.unpack(prefix)
        if size >= _OUT_OF_BAND:
            buffers.append(_new_buffer(size))
            stream.readinto(buffers[-1])
        else:
            yield pickle.loads(stream.read(size), buffers=buffers)
            buffers = []


def _new_buffer(flagged_size: int) -> memoryview:
    """Its pages are touched only as they are filled, so that the event loop takes the page faults a few at a time.

    A bytearray would touch them all at once. NumPy would ask for huge pages, of which each can take milliseconds.
    """
    return memoryview(mmap.mmap(-1, flagged_size - _OUT_OF_BAND, mmap.MAP_PRIVATE))
