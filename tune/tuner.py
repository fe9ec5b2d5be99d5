"""Runs `luce tune`: it searches the kernel settings and then the serving settings, and saves a profile."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from luce.bench.host import device_for, host_for
from luce.build.checks import require_working
from luce.compat.settings import with_released_keys
from luce.conf.compose import parse_overrides
from luce.conf.detect.cpu import runnable_archs, usable_cores
from luce.conf.detect.device import Device
from luce.conf.files import literal_path
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend, HardwareConfig
from luce.conf.split import cpu_assists
from luce.engine.experts.usage import UNSAVED, gathering_for
from luce.engine.startup.loading import require_split_working, usable_bytes
from luce.engine.startup.split.resolver import usable_gpus
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.sources.synthetic import is_synthetic
from luce.pipeline import fetch_with_usable_drafter, memory_resolver, resolve_memory
from luce.progress import notice
from luce.serve.model import Model
from luce.serve.workers.templates import BoundedTemplate
from luce.tune.profiles.offload_sizes import SIZES, fit_sizes, largest_sizes
from luce.tune.profiles.record import (
    CHOSEN,
    PROFILE_VERSION,
    Digests,
    Measurements,
    ModelChoice,
    Profile,
    Serving,
    digests_for,
    profile_path,
    read_profile,
    write_profile,
)
from luce.tune.profiles.resolve import Composer, model_layer, without_profile
from luce.tune.profiles.values import THREADS, TUNABLE, Values, value_of
from luce.tune.report.page import write_report
from luce.tune.search.candidates import candidate_for
from luce.tune.search.conditions import kernel_conditions, serving_conditions
from luce.tune.search.database import parse_storage
from luce.tune.search.space import Declarations, Space
from luce.tune.search.stages import tune_kernels, tune_serving
from luce.tune.search.study import History, open_study, tuning_lock
from luce.tune.trials.kernel_trial import workload_context_for
from luce.tune.trials.quality import QualityGate
from luce.tune.trials.serving_evaluator import ServingEvaluator
from luce.tune.trials.workloads import Workload, load_workload, typical_context


@dataclass(frozen=True)
class Tuned:
    name: str
    path: Path
    report: Path
    profile: Profile
    # The profile's values that differ from the defaults.
    changes: Values
    # The speed-up in the final A/B test: on the workload if there was a serving stage, or else in the kernels' score.
    speedup: float
    stages: dict[str, History]


@dataclass(frozen=True)
class _Search:
    """What both stages start from. `config` is the baseline, in which every searched setting has its default."""

    config: Config
    model: ModelFile
    declarations: Declarations
    space: Space
    # The settings that the user gave and that are not searched.
    fixed: Values
    # The longest context of one request, with the defaults.
    context: int
    # Whether the serving stage gathers the experts' usage counts.
    counts_uses: bool


def tune(overrides: Sequence[str]) -> Tuned:
    """When an existing profile is tuned again, its earlier values are ignored."""
    given = parse_overrides(overrides)
    name = given.get("profile")
    inherited = _model_of(name, overrides) if name else {}
    search = _plan_search(overrides, inherited)
    config, model, space = search.config, search.model, search.space
    kernel_space, serving_space = space.of_stage(kernels=True), space.of_stage(kernels=False)
    workload, long_context = _open_workload(search)
    config.tune.workload_context = long_context
    digests = digests_for(model.header, config.hardware)
    conditions = kernel_conditions(config, digests, search.fixed)
    seconds = config.tune.minutes * 60
    serving_seconds = seconds * config.tune.serving_share if serving_space.choices else 0

    name = name or _default_name(config, digests)
    serving, began = None, time.monotonic()
    with tuning_lock(), gathering_for(name):
        also = f", also at a context of {long_context:,} tokens" if long_context else ""
        notice(f"Tuning the kernels{also}.")
        with open_study(config.tune.storage, kernel_space, conditions) as study:
            kernels = tune_kernels(study, config, model, seconds - serving_seconds)
            stages, values = {"kernels": study.history()}, kernels.values | serving_space.defaults
        if workload:
            seconds_left = max(serving_seconds, seconds - (time.monotonic() - began))
            stages["serving"], values, serving = _search_serving(
                search, workload, kernels.values, conditions, seconds_left
            )

    changes = space.changes(values)
    measurements = Measurements(
        date=datetime.now(UTC).replace(microsecond=0),
        random_weights=is_synthetic(model.header),
        context=config.tune.context,
        few_rows=config.tune.verify_tokens,
        trials=stages["kernels"].spent,
        defaults=kernels.defaults,
        tuned=kernels.tuned if kernel_space.changes(values) else kernels.defaults,
        beat_defaults=bool(changes),
        serving=serving,
        workload_context=long_context,
    )
    profile = Profile(
        version=PROFILE_VERSION,
        model=_model_choice(config, {**inherited, **given}),
        values=search.fixed | values,
        measurements=measurements,
        host=host_for(config.hardware),
        digests=digests,
        # The offload sizes have no default of their own: the search derived them from the free memory.
        defaults={key: value for key, value in space.defaults.items() if key not in SIZES},
    )
    path, report = write_profile(name, profile), write_report(name, profile, changes, stages, config)
    return Tuned(name, path, report, profile, changes, measurements.speedup(config.tune.weights), stages)


def _fetch_requested(requested: Config) -> tuple[Config, ModelFile]:
    """Checks the machine and fetches the model. The config that it returns says whether to split and to offload."""
    device = require_present(requested.hardware)
    if requested.tune.storage:
        parse_storage(requested.tune.storage)  # rejects a bad URL before any download
    (require_split_working if requested.split.devices else require_working)(requested)
    requested, model = fetch_with_usable_drafter(requested)
    network = network_of(model.header)
    if usable_gpus(requested):
        requested.split.devices = resolve_memory(network, requested, quiet=True).split.devices
    requested.experts.offload = memory_resolver(network, usable_bytes(requested, device)).offload(requested)
    return requested, model


def _plan_search(overrides: Sequence[str], inherited: Values) -> _Search:
    given = parse_overrides(overrides)
    requested, model = _fetch_requested(Composer().load(without_profile(overrides), inherited))
    network = network_of(model.header)
    declarations = Declarations(
        replace(requested, model=replace(requested.model, synthetic=is_synthetic(model.header)))
    )

    # A searched key on the command line is only a starting point, so the baseline config leaves it out.
    starts = declarations.starts(given)
    config = Composer().load([f"{key}={given[key]}" for key in given if key not in {"profile", *starts}], inherited)
    config.experts.offload, config.split.devices = requested.experts.offload, requested.split.devices
    if config.draft.optional and not requested.draft.kind.has_weights:
        config.draft = requested.draft
    fit_sizes(network, config, set(SIZES))
    config = resolve_memory(network, config)
    counts_uses = bool(config.experts.offload) and config.experts.save_counts
    config.profile, config.experts.save_counts = UNSAVED, False
    defaults = candidate_for(config, model, {})

    settings = {key: value_of(requested, key) for key in given if key.startswith(TUNABLE)}
    fixed = {key: value for key, value in settings.items() if key not in starts}
    threads = {THREADS: usable_cores()} if cpu_assists(config) else {}
    space = declarations.space(config, settings, largest_sizes(defaults.project.manifest, config) | threads)
    return _Search(config, model, declarations, space, fixed, defaults.plan.request_context, counts_uses)


def _open_workload(search: _Search) -> tuple[Workload | None, int]:
    """Returns the serving stage's workload, and the second context at which the kernels are timed, or 0 for none."""
    config, header, context = search.config, search.model.header, search.context
    workload = None
    if config.tune.serving_share:
        workload = load_workload(config, Model(header, config, template=BoundedTemplate(header, config)), context)
    capacity = min(context, config.kvflash.pool or context)
    return workload, workload_context_for(config, typical_context(config, workload, context), capacity)


def _search_serving(
    search: _Search, workload: Workload, kernel_values: Values, kernel_stage_conditions: object, seconds: float
) -> tuple[History, Values, Serving]:
    config, model, space = search.config, search.model, search.space.of_stage(kernels=False)
    notice(f"Tuning the serving on {workload.name!r}, with draft={config.draft.name}.")
    conditions = [
        kernel_stage_conditions,
        with_released_keys(kernel_values),
        serving_conditions(config, model, workload),
    ]
    with open_study(config.tune.storage, space, conditions) as study:
        gate = QualityGate(config, model, search.declarations, search.context)
        start = kernel_values | space.defaults
        evaluator = ServingEvaluator(config, model, start, workload, gate, counts_uses=search.counts_uses)
        result = tune_serving(study, evaluator, kernel_values, search.space.of_stage(kernels=True).defaults, seconds)
        serving = Serving(
            workload=workload.name,
            draft=config.draft.name,
            requests=len(workload.requests),
            trials=study.spent(),
            defaults=result.defaults,
            tuned=result.tuned,
            losses=result.losses,
            quality=result.quality,
        )
        return study.history(), result.values, serving


def require_present(hardware: HardwareConfig) -> Device:
    """A build may run on a GPU other than its own, but its times there would say nothing about the intended GPU."""
    device = device_for(hardware)
    if device is None:
        found = f"no {hardware.backend.upper()} GPU"
    elif hardware.backend is Backend.cpu:
        if hardware.arch in runnable_archs():
            return device
        found = f"a CPU without {hardware.arch}"
    else:
        named = not hardware.device_names or any(words in device.name for words in hardware.device_names)
        if named and hardware.arch == device.arch:
            return device
        found = f"{device.name} ({device.arch})"
    raise LuceError(
        f"cannot tune for {hardware.name} ({hardware.arch}), since this machine has {found}; "
        "tune on that hardware, or leave out hardware="
    )


def _model_of(name: str, overrides: Sequence[str]) -> Values:
    """Returns the model settings of an existing profile, because tuning it again keeps its model."""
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
    settings = {key: value for key, value in given.items() if key.startswith(CHOSEN) and not key.startswith(TUNABLE)}
    for key in ("model.source", "model.chat_template", "draft.source"):
        if (source := settings.get(key)) and (path := literal_path(str(source))).exists():
            settings[key] = str(path)
    draft = config.choices["draft"] if {"draft", "draft.source"} & given.keys() else None
    return ModelChoice(choice=config.choices["model"], draft=draft, settings=settings)


def _default_name(config: Config, digests: Digests) -> str:
    words = re.findall(r"[\w.]+", f"{config.model.name[:32]} {config.hardware.name[:16]}")
    return "-".join([*words, digests.tensors[:6]]).lstrip(".-")
