"""Runs a study's trials until its budget is spent."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import optuna

from luce.build.builder import Build
from luce.conf.detect.cpu import usable_cores
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.conf.split import cpu_assists
from luce.errors import LuceError
from luce.progress import notice
from luce.tune.profiles.values import describe
from luce.tune.search.candidates import Candidate
from luce.tune.search.study import OUT_OF_TIME, Outcome, Study, TrialStatus, values_of
from luce.tune.trials.evaluator import Evaluator, WrongResults
from luce.tune.trials.isolation import TrialFailed

CORES_FOR_A_BUILD = 4
# A candidate is chosen without the results of those queued before it, so a long queue weakens the search.
MAX_BUILDS_AHEAD = 4


def builds_ahead(config: Config) -> int:
    """Returns how many candidates compile while one is timed. On the CPU, a compiler would take the trial's cores."""
    if config.hardware.backend is Backend.cpu or cpu_assists(config):
        return 0
    return min(MAX_BUILDS_AHEAD, (usable_cores() - 1) // CORES_FOR_A_BUILD)


@dataclass(frozen=True)
class _Queued:
    trial: optuna.Trial
    candidate: Candidate
    compiled: Future[Build]


class Search:
    def __init__(self, study: Study, evaluator: Evaluator) -> None:
        self._study, self._evaluator = study, evaluator
        self._queue: deque[_Queued] = deque()
        # For each queued candidate's digest, the trials with the same digest that wait for its outcome.
        self._duplicates: dict[str, list[optuna.Trial]] = {}

    def run(self, seconds: float) -> None:
        """The trial of the defaults is recorded even if `seconds` is too short for it."""
        study, config = self._study, self._evaluator.config
        deadline = time.monotonic() + seconds
        depth, max_trials = builds_ahead(config) + 1, config.tune.trials
        if spent := study.spent():
            notice(f"Resuming {study.name}, which holds {spent} of tune.trials={max_trials} trials.")
        compilers = ThreadPoolExecutor(depth)
        try:
            while not (spent := study.spent()) or time.monotonic() < deadline:
                has_room = len(self._queue) < depth and spent + len(self._queue) < max_trials
                if has_room and (trial := study.propose()):
                    self._admit(trial, compilers)
                elif self._queue:
                    self._finish(self._queue.popleft())
                else:
                    break
        finally:
            compilers.shutdown(cancel_futures=True)
        study.abandon_running()
        is_cut_short = time.monotonic() >= deadline and study.spent() < max_trials and not study.is_exhausted()
        study.leave_note(OUT_OF_TIME, is_cut_short)
        if is_cut_short:
            notice(f"The search ran out of time after {study.spent()} of tune.trials={max_trials} trials.")

    def _admit(self, trial: optuna.Trial, compilers: ThreadPoolExecutor) -> None:
        try:
            candidate = self._evaluator.generate(values_of(trial))
        except LuceError as refusal:
            self._record(trial, Outcome(status=TrialStatus.refused, detail=str(refusal)))
            return
        if same := [outcome for _, outcome in self._study.outcomes() if outcome.digest == candidate.digest]:
            self._record_duplicate(trial, same[0])
        elif candidate.digest in self._duplicates:
            self._duplicates[candidate.digest].append(trial)
        else:
            self._duplicates[candidate.digest] = []
            self._queue.append(_Queued(trial, candidate, compilers.submit(candidate.compile)))

    def _finish(self, queued: _Queued) -> None:
        digest = queued.candidate.digest
        outcome = self._outcome_of(queued).model_copy(update={"digest": digest})
        self._record(queued.trial, outcome)
        for duplicate in self._duplicates.pop(digest):
            self._record_duplicate(duplicate, outcome)

    def _outcome_of(self, queued: _Queued) -> Outcome:
        if queued.candidate.digest == self._evaluator.defaults.digest:
            return self._evaluator.defaults_outcome
        try:
            return self._evaluator.evaluate(queued.candidate, queued.compiled.result())
        except LuceError as error:
            return Outcome(status=TrialStatus.failed, detail=f"did not build: {error}")
        except TrialFailed as failure:
            status = TrialStatus.wrong if isinstance(failure, WrongResults) else TrialStatus.failed
            return Outcome(status=status, detail=str(failure))

    def _record_duplicate(self, trial: optuna.Trial, outcome: Outcome) -> None:
        self._study.record(trial, outcome.model_copy(update={"status": TrialStatus.same}))

    def _record(self, trial: optuna.Trial, outcome: Outcome) -> None:
        self._study.record(trial, outcome)
        label = "Refused" if outcome.status is TrialStatus.refused else f"Trial {self._study.spent()}"
        default_score = self._evaluator.defaults_outcome.score
        gain = f"{default_score / outcome.score:.3f}x; " if default_score and outcome.score else ""
        changes = describe(self._study.space.changes(values_of(trial))) or "defaults"
        notice(f"{label} ({changes}): {gain}{outcome.detail}")
