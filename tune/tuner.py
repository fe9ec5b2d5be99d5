"""`luce tune` from end to end: search, race, save."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

from luce.bench.host import device_for, host_for
from luce.conf.compose import load_config, parse_overrides
from luce.conf.detect.cpu import runnable_archs
from luce.conf.groups import literal_path
from luce.conf.hardware_schema import Backend, HardwareConfig
from luce.conf.schema import Config
from luce.errors import LuceError
from luce.models.sources import fetch
from luce.models.synthetic import is_synthetic
from luce.progress import notice
from luce.tune.candidates import Judge
from luce.tune.profiles import model_layer, without_profile
from luce.tune.race import RaceResult, race
from luce.tune.record import (
    CHOSEN,
    PROFILE_VERSION,
    Digests,
    Measurements,
    ModelChoice,
    Profile,
    digests_for,
    profile_path,
    read_profile,
    write_profile,
)
from luce.tune.search import Search
from luce.tune.space import load_space
from luce.tune.study import Study, Verdict, open_study
from luce.tune.trial import TrialFailed
from luce.tune.values import TUNABLE, Values, describe, value_of


@dataclass(frozen=True)
class Tuned:
    name: str
    path: Path
    profile: Profile
    # The profile's values that are not the defaults.
    changes: Values
    # Of the weighted mean of the times, in the race.
    speedup: float
    study: str
    verdicts: Counter[Verdict]


def tune(overrides: Sequence[str]) -> Tuned:
    """The search starts from the defaults with the overrides applied, never from a profile's values."""
    given = parse_overrides(overrides)
    name = given.get("profile")
    inherited = _model_of(name, overrides) if name else {}
    config = load_config(without_profile(overrides), layer=inherited)
    require_present(config.hardware)
    space = load_space(config)
    choice = _model_choice(config, {**inherited, **given})
    fixed = {key: value_of(config, key) for key in given if key.startswith(TUNABLE)}
    model = fetch(config.model)
    digests, host = digests_for(model.header, config.hardware), host_for(config.hardware)

    with open_study(config.tune.storage, space, _conditions(config, digests, fixed)) as study:
        judge = Judge(config, model, space.defaults)
        Search(study, judge, config).run()
        best = study.best()
        result = _race(judge, study, best, config)
    values, speed = (best, result.challenger) if result.won else (space.defaults, result.defaults)
    measurements = Measurements(
        date=datetime.now(UTC).replace(microsecond=0),
        random_weights=is_synthetic(model.header),
        context=config.tune.context,
        few_rows=config.tune.few_rows,
        trials=study.spent(),
        defaults=result.defaults,
        tuned=speed,
        beat_defaults=result.won,
    )
    profile = Profile(
        version=PROFILE_VERSION,
        model=choice,
        values=fixed | values,
        measurements=measurements,
        host=host,
        digests=digests,
    )
    name = name or _default_name(config, digests)
    speedup = result.defaults.score(config.tune.weights) / speed.score(config.tune.weights)
    verdicts = Counter(outcome.verdict for _, outcome in study.outcomes())
    return Tuned(name, write_profile(name, profile), profile, space.changes(values), speedup, study.name, verdicts)


def require_present(hardware: HardwareConfig) -> None:
    """A build may run on another card than its own, but the times would say nothing of the card that it is for."""
    device = device_for(hardware)
    if device is None:
        found = f"no {hardware.backend.upper()} GPU"
    elif hardware.backend is Backend.cpu:
        if hardware.arch in runnable_archs():
            return
        found = f"a CPU without {hardware.arch}"
    else:
        named = not hardware.device_names or any(words in device.name for words in hardware.device_names)
        if named and hardware.arch == device.arch:
            return
        found = f"{device.name} ({device.arch})"
    raise LuceError(
        f"cannot tune for {hardware.name} ({hardware.arch}), since this machine has {found}; "
        "tune on that hardware, or leave out hardware="
    )


def _model_of(name: str, overrides: Sequence[str]) -> Values:
    """Tuning a profile again keeps its model."""
    path = profile_path(name)
    if not path.exists():
        return {}
    try:
        return model_layer(read_profile(path)[0], overrides)
    except LuceError as error:
        if "model" in parse_overrides(overrides):
            return {}
        raise LuceError(f"{error} (to replace the file, name the model with model=)") from error


def _model_choice(config: Config, given: Values) -> ModelChoice:
    settings = {key: value for key, value in given.items() if key.startswith(CHOSEN)}
    for key in ("model.source", "draft.source"):
        if (source := settings.get(key)) and (path := literal_path(str(source))).exists():
            settings[key] = str(path)
    draft = config.choices["draft"] if {"draft", "draft.source"} & given.keys() else None
    return ModelChoice(choice=config.choices["model"], draft=draft, settings=settings)


def _conditions(config: Config, digests: Digests, fixed: Values) -> object:
    """All that decides a trial's score, apart from the space. Two machines with equal conditions may share a study."""
    tune = config.tune
    hardware = asdict(config.hardware) | {"memory_gib": round(config.hardware.memory_gib)}
    model = [digests.model_dump(), asdict(config.kernels), asdict(config.batch), fixed]
    objective = [tune.context, tune.few_rows, asdict(tune.weights), tune.tolerance]
    return [host_for(config.hardware).device, hardware, model, objective]


def _race(judge: Judge, study: Study, best: Values, config: Config) -> RaceResult:
    walkover = RaceResult(judge.defaults_speed, judge.defaults_speed, won=False)
    defaults, challenger = judge.defaults, judge.generate(best)
    if challenger.digest == defaults.digest:
        return walkover
    notice(f"Racing {describe(study.space.changes(best))} against the defaults.")
    defaults_build, challenger_build = defaults.compile(), challenger.compile()
    try:
        return race(
            lambda: judge.time(defaults, defaults_build), lambda: judge.time(challenger, challenger_build), config.tune
        )
    except TrialFailed as failure:
        notice(f"A run of the race {failure}.")
        return walkover


def _default_name(config: Config, digests: Digests) -> str:
    words = re.findall(r"[\w.]+", f"{config.model.name[:32]} {config.hardware.name[:16]}")
    return "-".join([*words, digests.tensors[:6]]).lstrip(".-")
