"""Takes a point of the search space from its values to a checked time."""

from dataclasses import dataclass, replace

from luce.build.builder import Build, build
from luce.codegen.generate import generate
from luce.codegen.project import Project
from luce.conf.draft_schema import DraftConfig, DraftKind
from luce.conf.schema import Config
from luce.engine.memory import plan_memory
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf_file import ModelFile
from luce.tune.record import Speed, digest_of
from luce.tune.trial import Evidence, TrialFailed, run_trial
from luce.tune.values import COMPILED, Values, with_values


class WrongResults(TrialFailed):
    """A candidate ran, but does not compute what the defaults do."""


@dataclass(frozen=True)
class Candidate:
    config: Config
    project: Project
    # Equal for two candidates when the device would do just the same for both.
    digest: str

    def compile(self) -> Build:
        return build(self.project, self.config)


class Judge:
    """Holds the defaults' logits, which every other candidate must reproduce."""

    def __init__(self, config: Config, model: ModelFile, defaults: Values) -> None:
        self._config, self._model, self._network = config, model, network_of(model.header)
        self.defaults = self.generate(defaults)
        try:
            self._reference = run_trial(self.defaults.compile(), model.path, self.defaults.config)
            self.defaults_speed = self._checked(self._reference)
        except TrialFailed as failure:
            remedy = "check them with `luce bench speed`, or give other settings to start from"
            raise LuceError(f"the trial of the default settings {failure}; {remedy}") from failure

    def generate(self, values: Values) -> Candidate:
        """Raises a LuceError for values that cannot work, without compiling anything."""
        config = with_values(self._config, values)
        if config.tune.few_rows > min(config.batch.outputs, config.batch.rows):
            raise LuceError(f"tune.few_rows={config.tune.few_rows} is more than batch.outputs or batch.rows; lower it")
        project = generate(self._network, config)
        plan_memory(project.manifest, config).require_fit()
        if config.draft.kind is DraftKind.dflash:
            # The values must suit the drafter too, but only the model's own kernels are timed.
            project = generate(self._network, replace(config, draft=DraftConfig()))
        at_run_time = {key: value for key, value in values.items() if not key.startswith(COMPILED)}
        return Candidate(config, project, digest_of([dict(project.files), project.flags, at_run_time]))

    def time(self, candidate: Candidate, compiled: Build) -> Speed:
        return self._checked(run_trial(compiled, self._model.path, candidate.config))

    def _checked(self, evidence: Evidence) -> Speed:
        if fault := evidence.fault(self._reference, self._config.tune.tolerance):
            raise WrongResults(f"is wrong: {fault}")
        return evidence.speed
