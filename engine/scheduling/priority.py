"""Lets a short request, such as an editor's autocompletion, overtake a long prefill, without starving that prefill.

A prefill chunk takes many times as long as a decode step.
If the two simply alternated, a short reply would wait for one chunk between every two of its tokens.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from luce.engine.scheduling.jobs import Job

# A request is short while it is within both limits. Its `max_tokens` is no guide, since most clients set none.
SHORT_PREFILL_TOKENS = 4096
SHORT_REPLY_TOKENS = 128
# A request overtakes only a prompt that is at least this many times as long as its own.
MIN_LENGTH_RATIO = 4
# A long prefill gets a chunk after it has been deferred for this many steps.
MAX_DEFERRED_STEPS = 32


class Deferred(NamedTuple):
    prefills: list[Job]
    auxiliary: bool


class ShortRequestPriority:
    """A prefill that fits in one pass of `pass_tokens` is never deferred."""

    def __init__(self, pass_tokens: int) -> None:
        self._pass_tokens = pass_tokens
        self._deferred_steps = 0

    def defer(self, running: Collection[Job], prefilling: Collection[Job], auxiliary_tokens: int) -> Deferred | None:
        """Returns what this step leaves out, if anything. An auxiliary job counts as the prefill that it serves."""
        if not (prefilling or auxiliary_tokens) or self._deferred_steps >= MAX_DEFERRED_STEPS:
            return None
        short = [job.prefill_tokens for job in running if _is_short(job) and (job.decoding or job in prefilling)]
        if not short:
            return None
        min_long_tokens = max(self._pass_tokens + 1, MIN_LENGTH_RATIO * min(short))
        prefills = [job for job in prefilling if job.prefill_tokens >= min_long_tokens]
        auxiliary = auxiliary_tokens >= min_long_tokens
        if not (prefills or auxiliary):
            return None
        self._deferred_steps += 1
        return Deferred(prefills, auxiliary)

    def reset(self) -> None:
        """The scheduler calls this after a prefill pass that deferred nothing."""
        self._deferred_steps = 0


def admission_order(waiting: Sequence[Job], running: Collection[Job]) -> Iterator[Job]:
    """Yields the head of the queue, and then a much shorter job that may be backfilled if the head does not fit.

    Backfilling ends once the jobs that arrived before the head have finished, so the head cannot starve.
    """
    yield (head := waiting[0])
    if not head.inherits_slot and any(job.arrival < head.arrival for job in running):
        shortest = min(waiting, key=lambda job: len(job.tokens))
        if MIN_LENGTH_RATIO * len(shortest.tokens) <= len(head.tokens):
            yield shortest


def _is_short(job: Job) -> bool:
    return job.prefill_tokens <= SHORT_PREFILL_TOKENS and job.generated < SHORT_REPLY_TOKENS
