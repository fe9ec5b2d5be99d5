"""The clock that times speculative steps for the adaptive budget."""

from collections.abc import Callable
from time import perf_counter, thread_time

from luce.conf.schema.hardware import Backend
from luce.engine.runtime.runner import Runner


def step_clock(runner: Runner) -> Callable[[], float]:
    """On a CPU, the calling thread computes or spins for a whole pass, so its CPU time is the pass's cost.

    Unlike wall time, that leaves out the time slices of other programs, which would make a small step look large.
    Wall time remains for a step that may sleep on another device or on the disk.
    """
    is_on_cpu = all(executor.manifest.backend is Backend.cpu for executor in runner.executors)
    never_sleeps = is_on_cpu and not (runner.drafts_remotely or runner.experts)
    return thread_time if never_sleeps and _is_precise(thread_time) else perf_counter


def _is_precise(clock: Callable[[], float]) -> bool:
    """Some sandboxes advance a thread's CPU time only every 10 ms."""
    began = clock()
    return 0 < clock() - began < 1e-3
