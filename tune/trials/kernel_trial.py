"""A trial of the kernel stage: it times whole forward passes, and records the logits that verify them.

No kernel is timed in a loop by itself.
A pass reads all other weights between two reads of one weight, so the caches are as cold as they are in serving.
"""

from functools import partial
from pathlib import Path
from statistics import median

from luce.bench.speculation import longest_reply, steady_drafting, time_speculation
from luce.bench.timing import Stopwatch, Workload
from luce.build.builder import Build
from luce.codegen.plan import ceil_div
from luce.conf.schema import Config
from luce.conf.split import main_index
from luce.engine.runtime.runner import Runner
from luce.engine.runtime.split_executor import PartExperts
from luce.engine.speculation.speculator import Speculator
from luce.engine.startup.loading import device_at, usable_bytes
from luce.errors import LuceError
from luce.models.gguf.file import ModelFile
from luce.pipeline import open_decoder, plan_memory
from luce.tune.profiles.record import PassTimes, Speed
from luce.tune.trials.isolation import isolated
from luce.tune.trials.reference_logits import TrialOutputs, record_outputs

WARMUP = 2
# Below this context, or below twice `tune.context`, timing the workload's context too would tell nothing new.
MIN_WORKLOAD_CONTEXT = 1024


def run_trial(build: Build, model: Path, config: Config, is_reference: bool = False) -> tuple[Speed, TrialOutputs]:
    return isolated(partial(_measure, build, model, config, is_reference), config.tune.trial_seconds)


def workload_context_for(config: Config, typical: int, capacity: int) -> int:
    """Resolves `tune.workload_context`, given the workload's typical context and the most that a request may hold."""
    tune = config.tune
    room = max(0, capacity - _tokens_beyond(_workload(config, 0, filled=True), config))
    if tune.workload_context is None:
        context = min(typical, room)
        return context if context >= max(MIN_WORKLOAD_CONTEXT, 2 * tune.context) else 0
    if tune.workload_context > room:
        cause = f"tune.workload_context={tune.workload_context} leaves a trial no room in a context of {capacity}"
        raise LuceError(f"{cause}; set it to {room} or less, or raise kv.context")
    return tune.workload_context


def _workload(config: Config, context: int, *, filled: bool) -> Workload:
    return Workload((1, config.tune.verify_tokens), context, 1, WARMUP, config.tune.repeats, filled)


def _tokens_beyond(workload: Workload, config: Config) -> int:
    """Returns the most tokens that a trial appends to the workload's context."""
    return max(workload.longest() - workload.context, config.tune.context, longest_reply(workload, config))


def _measure(build: Build, model: Path, config: Config, is_reference: bool) -> tuple[Speed, TrialOutputs]:
    short = _workload(config, config.tune.context, filled=False)
    long = _workload(config, config.tune.workload_context or 0, filled=True)
    longest = max(workload.context + _tokens_beyond(workload, config) for workload in (short, long))
    pages = ceil_div(longest, build.manifest.limits.page_tokens)
    plan = plan_memory(
        build.manifest, config, usable_bytes(config, device_at(config.hardware, device := main_index(config)))
    )
    runner = Runner(
        build,
        ModelFile(model),
        pages=pages,
        slots=1,
        threads=config.hardware.compute_units,
        device=device,
        expert_slots=plan.expert_slots,
        part_experts=[PartExperts(part.plan.expert_slots) for part in plan.split],
    )
    with runner:
        drafter = _open_drafter(runner, config)
        outputs = record_outputs(runner, config, drafter, is_reference=is_reference, long_context=long.context)
        times = _time_passes(runner, drafter, short, config)
        long_times = _time_passes(runner, drafter, long, config) if long.context else None
    return Speed(**dict(times), at_workload_context=long_times), outputs


def _time_passes(runner: Runner, drafter: Speculator | None, workload: Workload, config: Config) -> PassTimes:
    """The timed prefill has `tune.context` tokens. They follow the workload's context if that is filled."""
    tune, stopwatch = config.tune, Stopwatch(runner, workload.users)
    times = stopwatch.run_filled(workload, tune.context) if workload.filled else stopwatch.run(workload)
    stopwatch.release()
    return PassTimes(
        one_row_ms=round(median(times.step_ms[1]), 4),
        few_rows_ms=round(median(times.step_ms[tune.verify_tokens]), 4),
        prefill_tokens_per_second=round(tune.context / median(times.prefill_ms) * 1e3, 3),
        speculation_ms=round(time_speculation(drafter, workload, config).ms, 4) if drafter else 0,
    )


def _open_drafter(runner: Runner, config: Config) -> Speculator | None:
    """Returns a speculator if this build has a drafter's kernels."""
    if "drafted" not in runner.manifest.exports:
        return None
    decoder = open_decoder(runner, steady_drafting(config))
    assert isinstance(decoder, Speculator)
    return decoder
