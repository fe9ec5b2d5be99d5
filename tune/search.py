"""Runs a study's trials until its budget is spent."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import optuna

from luce.build.builder import Build
from luce.conf.detect.cpu import usable_cores
from luce.conf.hardware_schema import Backend
from luce.conf.schema import Config
from luce.errors import LuceError
from luce.progress import notice
from luce.tune.candidates import Candidate, Judge, WrongResults
from luce.tune.study import Outcome, Study, Verdict
from luce.tune.trial import TrialFailed
from luce.tune.values import describe

CORES_FOR_A_BUILD = 4
# A candidate is chosen without the results of those ahead of it, so a long queue makes the search blind.
MOST_AHEAD = 4


def builds_ahead(config: Config) -> int:
    """How many candidates compile while one is timed. On a CPU none: the compiler would take the trial's cores."""
    if config.hardware.backend is Backend.cpu:
        return 0
    return min(MOST_AHEAD, (usable_cores() - 1) // CORES_FOR_A_BUILD)


@dataclass(frozen=True)
class _Queued:
    trial: optuna.Trial
    candidate: Candidate
    compiled: Future[Build]


class Search:
    def __init__(self, study: Study, judge: Judge, config: Config) -> None:
        self._study, self._judge, self._config = study, judge, config
        self._queue: deque[_Queued] = deque()
        # Trials that await the outcome of a queued one with the same source, by its digest.
        self._twins: dict[str, list[optuna.Trial]] = {}
        self._outcomes = {outcome.digest: outcome for _, outcome in study.outcomes()}
        self._spent = study.spent()

    def run(self) -> None:
        """However short the budget, the defaults' trial is recorded."""
        tune, depth = self._config.tune, builds_ahead(self._config) + 1
        deadline = time.monotonic() + tune.minutes * 60
        if self._spent:
            notice(f"Resuming {self._study.name}, which holds {self._spent} of tune.trials={tune.trials} trials.")
        compilers = ThreadPoolExecutor(depth)
        try:
            while not self._spent or time.monotonic() < deadline:
                has_room = len(self._queue) < depth and self._spent + len(self._queue) < tune.trials
                if has_room and (trial := self._study.propose()):
                    self._admit(trial, compilers)
                elif self._queue:
                    self._finish(self._queue.popleft())
                else:
                    break
        finally:
            compilers.shutdown(cancel_futures=True)
        self._study.abandon_running()

    def _admit(self, trial: optuna.Trial, compilers: ThreadPoolExecutor) -> None:
        try:
            candidate = self._judge.generate(trial.params)
        except LuceError as refusal:
            self._record(trial, Outcome(Verdict.refused, str(refusal)))
            return
        if candidate.digest in self._outcomes:
            self._study.record(trial, replace(self._outcomes[candidate.digest], verdict=Verdict.same))
        elif candidate.digest in self._twins:
            self._twins[candidate.digest].append(trial)
        else:
            self._twins[candidate.digest] = []
            self._queue.append(_Queued(trial, candidate, compilers.submit(candidate.compile)))

    def _finish(self, queued: _Queued) -> None:
        digest = queued.candidate.digest
        outcome = self._outcomes[digest] = replace(self._outcome_of(queued), digest=digest)
        self._spent += 1
        self._record(queued.trial, outcome)
        for twin in self._twins.pop(digest):
            self._study.record(twin, replace(outcome, verdict=Verdict.same))

    def _outcome_of(self, queued: _Queued) -> Outcome:
        judge, weights = self._judge, self._config.tune.weights
        try:
            is_defaults = queued.candidate.digest == judge.defaults.digest
            speed = judge.defaults_speed if is_defaults else judge.time(queued.candidate, queued.compiled.result())
        except LuceError as error:
            return Outcome(Verdict.failed, f"did not build: {error}")
        except TrialFailed as failure:
            return Outcome(Verdict.wrong if isinstance(failure, WrongResults) else Verdict.failed, str(failure))
        score = speed.score(weights)
        return Outcome(Verdict.timed, f"{judge.defaults_speed.score(weights) / score:.3f}x; {speed}", score)

    def _record(self, trial: optuna.Trial, outcome: Outcome) -> None:
        self._study.record(trial, outcome)
        label = "Refused" if outcome.verdict is Verdict.refused else f"Trial {self._spent}"
        notice(f"{label} ({describe(self._study.space.changes(trial.params)) or 'defaults'}): {outcome.detail}")
