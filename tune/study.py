"""An Optuna study that resumes, and that proposes no point twice."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

import filelock
import optuna
import sqlalchemy
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from luce.errors import LuceError
from luce.storage import home
from luce.tune.record import digest_of
from luce.tune.space import Space
from luce.tune.values import Values

STUDY_VERSION = 1
RANDOM_TRIALS = 6


class Verdict(StrEnum):
    timed = "timed"
    failed = "failed"  # did not compile, crashed or hung
    wrong = "wrong"
    refused = "refused"  # by the generator or the memory plan
    same = "same"  # as an earlier candidate, in all that the device runs


# The other verdicts take no compile and no run, and do not count towards `tune.trials`.
COSTLY = (Verdict.timed, Verdict.failed, Verdict.wrong)


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str
    score: float | None = None
    # Of the candidate's source.
    digest: str | None = None


class Study:
    def __init__(self, study: optuna.Study, space: Space) -> None:
        self.name, self._study, self.space = study.study_name, study, space
        self._distributions = {key: CategoricalDistribution(choices) for key, choices in space.choices.items()}
        self.abandon_running()

    def abandon_running(self) -> None:
        """Ends this machine's unfinished trials, whose points may then be proposed again."""
        for trial in self._trials(TrialState.RUNNING):
            if trial.user_attrs.get("node", platform.node()) == platform.node():
                self._study.tell(trial.number, state=TrialState.FAIL)

    def outcomes(self) -> list[tuple[Values, Outcome]]:
        return [(trial.params, _outcome(trial)) for trial in self._trials(TrialState.COMPLETE, TrialState.PRUNED)]

    def spent(self) -> int:
        return sum(outcome.verdict in COSTLY for _, outcome in self.outcomes())

    def best(self) -> Values:
        """Of equal scores the earliest, so a candidate never displaces one with the same source."""
        timed = self._trials(TrialState.COMPLETE)
        return min(timed, key=lambda trial: trial.values).params if timed else self.space.defaults

    def propose(self) -> optuna.Trial | None:
        """The defaults; then by turns an untried neighbour of the best point, and the sampler's choice.

        With many keys and few trials, the sampler alone seldom comes near good defaults. None once all are tried.
        """
        tried = [trial.params for trial in self._trials(TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING)]
        if self.space.defaults not in tried:
            return self._ask(self.space.defaults)
        if len(tried) % 2 == 0:
            trial = self._ask(None)
            if trial.params not in tried:
                return trial
            self._study.tell(trial, state=TrialState.FAIL)
        untried = next((values for values in self.space.around(self.best()) if values not in tried), None)
        return None if untried is None else self._ask(untried)

    def record(self, trial: optuna.Trial, outcome: Outcome) -> None:
        trial.set_user_attr("outcome", [outcome.verdict, outcome.detail, outcome.digest])
        # The sampler learns to avoid what was pruned, and ignores what failed.
        state = TrialState.PRUNED if outcome.score is None else TrialState.COMPLETE
        self._study.tell(trial, outcome.score, state)

    def _ask(self, values: Values | None) -> optuna.Trial:
        if values is not None:
            self._study.enqueue_trial(values)
        trial = self._study.ask(dict(self._distributions))
        trial.set_user_attr("node", platform.node())
        return trial

    def _trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states)


@contextmanager
def open_study(storage_url: str | None, space: Space, conditions: object) -> Iterator[Study]:
    """The study of this space under these conditions: JSON of all else that decides a trial's score."""
    folder = home() / "studies"
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / "tuning.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise LuceError("another `luce tune` is running, and would spoil the times; wait for it to end") from error
    try:
        name = f"luce-{STUDY_VERSION}-{digest_of([conditions, space.choices])}"
        path = folder / f"{name}.db"
        url = storage_url or sqlalchemy.URL.create("sqlite", database=str(path)).render_as_string()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS)
        try:
            study = optuna.create_study(storage=url, sampler=sampler, study_name=name, load_if_exists=True)
        except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.OptunaError, ImportError, ValueError) as error:
            cause = str(error).splitlines()[0]
            if storage_url:
                raise LuceError(f"cannot open tune.storage ({cause}); give a URL like sqlite:///study.db") from error
            raise LuceError(f"cannot open the study {path} ({cause}); delete it to start afresh") from error
        yield Study(study, space)
    finally:
        lock.release()


def _outcome(trial: FrozenTrial) -> Outcome:
    verdict, detail, digest = trial.user_attrs["outcome"]
    return Outcome(Verdict(verdict), detail, trial.value, digest)
