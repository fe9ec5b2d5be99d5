"""The messages between the server, its fork server and its workers."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from struct import Struct
from typing import Any

from luce.errors import LuceError

# A command to the fork server, and the number of the worker that it concerns.
COMMAND = Struct("=BQ")


class Command(IntEnum):
    LOAD = 0  # comes with a file that holds the pickled factory of the workers' state
    FORK = 1  # comes with the new worker's end of its socket
    KILL = 2


@dataclass(frozen=True)
class Job:
    """The worker calls `function` with its state, and may allocate `memory_mib` more than it started with."""

    function: Callable[[Any], Any]
    memory_mib: int


@dataclass(frozen=True)
class Stage:
    """What a job is doing, and what the user can do about it. The error quotes both if the job exceeds a limit."""

    activity: str
    remedy: str
    # The name of a further timeout in ServeConfig, which applies to this stage alone.
    timeout_key: str | None = None
    # Whether the job has the whole of `serve.prepare_seconds` again from here on.
    restarts_timeout: bool = False


FIRST_STAGE = Stage("preparing the request", "send a smaller request")


@dataclass(frozen=True)
class Query:
    """A job's question to the server. The worker waits for the answer."""

    question: Any


@dataclass(frozen=True)
class Log:
    text: str


@dataclass(frozen=True)
class Done:
    value: Any
    # This is a traceback if the job raised an unexpected exception.
    error: LuceError | str | None
    # How much the worker's memory has grown since it was forked.
    grown_bytes: int
