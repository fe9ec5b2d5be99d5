"""Long work that runs a step at a time between decode steps: a scorer's passes, an encoder's, or a layered prefill."""

from collections.abc import Callable, Generator, Hashable
from typing import Any, NamedTuple

from luce.errors import LuceError


class AuxiliaryJob(NamedTuple):
    steps: Generator[None, None, Any]
    # It is called with the generator's result, or with the LuceError that the generator raised.
    on_done: Callable[[Any], None]
    # The length of the prompt that it serves, by which a short request may overtake it. With 0 none does.
    prefill_tokens: int = 0


class AuxiliaryQueue:
    """Each job needs a resource, such as the scorer, which serves its jobs one at a time and in order.

    The resources take turns, so an image does not wait for a long text to be ranked.
    """

    def __init__(self) -> None:
        self._jobs: dict[Hashable, dict[Hashable, AuxiliaryJob]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def prefill_tokens(self) -> int:
        """Returns the least `prefill_tokens` of the jobs whose turn it may be, or 0 if there are none."""
        return min((next(iter(jobs.values())).prefill_tokens for jobs in self._jobs.values()), default=0)

    def has_jobs_for(self, resource: Hashable) -> bool:
        return resource in self._jobs

    def submit(self, resource: Hashable, key: Hashable, job: AuxiliaryJob) -> None:
        self._jobs.setdefault(resource, {})[key] = job

    def cancel(self, resource: Hashable, key: Hashable) -> None:
        """A job that has ended is ignored."""
        jobs = self._jobs.get(resource, {})
        if job := jobs.pop(key, None):
            job.steps.close()
            if not jobs:
                del self._jobs[resource]

    def step(self, resource: Hashable | None = None) -> None:
        """Runs one step for the resource, which is by default the one that has waited longest."""
        resource = next(iter(self._jobs)) if resource is None else resource
        jobs = self._jobs[resource] = self._jobs.pop(resource)
        key, job = next(iter(jobs.items()))
        try:
            return next(job.steps)
        except StopIteration as end:
            result = end.value
        except LuceError as error:
            result = error
        self.cancel(resource, key)
        job.on_done(result)
