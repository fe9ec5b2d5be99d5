"""Takes a point of the search space from its values to a checked time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from luce.build.builder import Build, build
from luce.codegen.generate import generate
from luce.codegen.project import Project
from luce.conf.schema import Config
from luce.engine.memory import MemoryPlan, plan_memory
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf_file import ModelFile
from luce.tune.evidence import Evidence
from luce.tune.isolation import TrialFailed
from luce.tune.record import Speed, digest_of
from luce.tune.study import Outcome, Verdict
from luce.tune.tier_sizes import SIZES, as_berths, lowered_sizes
from luce.tune.trial import run_trial
from luce.tune.values import COMPILED, Values, describe, value_of, with_values


class WrongResults(TrialFailed):
    """A candidate ran, but does not compute what the defaults do."""


@dataclass(frozen=True)
class Candidate:
    config: Config
    project: Project
    plan: MemoryPlan
    # Equal for two candidates when the device would do just the same for both.
    digest: str

    def compile(self) -> Build:
        return build(self.project, self.config)


def candidate_for(config: Config, model: ModelFile, values: Values) -> Candidate:
    """Raises a LuceError for values that cannot work, without compiling anything."""
    resized = {key for key in SIZES if key in values and values[key] != value_of(config, key)}
    config, network = with_values(config, values), network_of(model.header)
    if config.tune.few_rows > min(config.batch.outputs, config.batch.rows):
        raise LuceError(f"tune.few_rows={config.tune.few_rows} is more than batch.outputs or batch.rows; lower it")
    project = generate(network, config)
    plan = plan_memory(project.manifest, config)
    plan.require_fit()
    if resized and (short := resized & lowered_sizes(project.manifest, config).keys()):
        raise LuceError(f"too little memory is free for {describe({key: values[key] for key in sorted(short)})}")
    at_run_time = as_berths({key: value for key, value in values.items() if not key.startswith(COMPILED)}, plan)
    return Candidate(config, project, plan, digest_of([dict(project.files), project.flags, at_run_time]))


class Judge(ABC):
    """A stage's way to try a candidate. It has run the defaults, whose logits every other candidate must reproduce."""

    defaults: Candidate
    defaults_outcome: Outcome

    def __init__(self, config: Config, model: ModelFile) -> None:
        self.config, self.model = config, model

    @abstractmethod
    def generate(self, values: Values) -> Candidate:
        """Raises a LuceError for values that cannot work."""

    @abstractmethod
    def assess(self, candidate: Candidate, compiled: Build) -> Outcome:
        """Raises TrialFailed."""

    def require_same(self, evidence: Evidence, reference: Evidence) -> None:
        if fault := evidence.fault(reference, self.config.tune.tolerance):
            raise WrongResults(f"is wrong: {fault}")


@contextmanager
def trying_defaults() -> Iterator[None]:
    try:
        yield
    except TrialFailed as failure:
        remedy = "check them with `luce bench speed`, or give other settings"
        raise LuceError(f"the trial of the default settings {failure}; {remedy}") from failure


class KernelJudge(Judge):
    def __init__(self, config: Config, model: ModelFile, defaults: Values) -> None:
        super().__init__(config, model)
        self.defaults = self.generate(defaults)
        with trying_defaults():
            compiled = self.defaults.compile()
            self.defaults_speed, self._reference = run_trial(compiled, model.path, self.defaults.config, True)
            self.require_same(self._reference, self._reference)
        self.defaults_outcome = self._outcome(self.defaults_speed)

    def generate(self, values: Values) -> Candidate:
        return candidate_for(self.config, self.model, values)

    def time(self, candidate: Candidate, compiled: Build) -> Speed:
        speed, evidence = run_trial(compiled, self.model.path, candidate.config)
        self.require_same(evidence, self._reference)
        return speed

    def assess(self, candidate: Candidate, compiled: Build) -> Outcome:
        return self._outcome(self.time(candidate, compiled))

    def _outcome(self, speed: Speed) -> Outcome:
        score = speed.score(self.config.tune.weights)
        return Outcome(verdict=Verdict.timed, detail=str(speed), score=score, accepted=True)
