"""`luce bench speed`: times prefill and decode steps, and compares each step with the memory bandwidth roofline."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from luce.bench.bandwidth import measure_read_gbs
from luce.bench.host import device_for, host_for
from luce.bench.llama_cpp import find_timer, time_llama_cpp
from luce.bench.llama_placement import placement_flags
from luce.bench.results import (
    Bandwidth,
    Breakdown,
    KernelTime,
    Memory,
    PartLayers,
    Prefill,
    Setup,
    SpeedResult,
    Step,
    Traffic,
)
from luce.bench.speculation import longest_reply, steady_drafting, time_speculation
from luce.bench.timing import Stopwatch, Times, Workload
from luce.build.builder import Build
from luce.build.checks import require_working
from luce.build.runnable import require_runnable
from luce.codegen.costs import Batch, Part, StageCosts
from luce.codegen.manifest import Manifest
from luce.codegen.plan import PAGE_TOKENS, round_up
from luce.codegen.program import BODY
from luce.conf.detect.device import Device
from luce.conf.devices import device_label
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend, HardwareConfig
from luce.conf.split import main_index
from luce.engine.runtime.runner import Runner
from luce.engine.scheduling.decoding import Decoder
from luce.engine.speculation.blocks import BlockSpeculator
from luce.engine.startup.loading import device_at, require_split_working, usable_bytes
from luce.engine.startup.memory import MemoryPlan
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.sources.synthetic import is_synthetic
from luce.pipeline import (
    build_model,
    fetch_weights,
    open_decoder,
    plan_memory,
    program_of,
    resolve_memory,
    start_runner,
)
from luce.progress import notice

KERNEL_REPEATS = 5


@dataclass(frozen=True)
class Subject:
    """A model that is loaded for timing. `config` is resolved, and `free_bytes` were free before the load."""

    config: Config
    model: ModelFile
    build: Build
    plan: MemoryPlan
    runner: Runner
    decoder: Decoder
    bandwidth: Bandwidth | None
    load_seconds: float
    free_bytes: int

    @cached_property
    def costs(self) -> StageCosts:
        return StageCosts(program_of(network_of(self.model.header), self.config).stages[BODY], self.config)

    def traffic(self, context: int, users: int) -> Traffic:
        """The weights are the build's packed ones, as one token reads them. They are the kernels' floors too."""
        costs = self.costs.of(Batch(context, tokens=1, outputs=1, sequences=users))
        return Traffic(
            weights=sum(kernel.decode_bytes for kernel in self.build.manifest.kernels),
            kv=round(costs[Part.attention].nbytes),
            state=round(costs[Part.state].nbytes),
        )

    def setup(self) -> Setup:
        """Call this after the first steps, since the driver allocates memory for them."""
        device = require_runnable(self.build.manifest, device=main_index(self.config))
        main = device_label(self.config.hardware.backend, main_index(self.config))
        on_main = self.plan.by_device(main)[main]
        planned = {name: sum(plan.parts[name] for plan in on_main) for name in self.plan.parts}
        used = None if device.unified_memory else self.free_bytes - device.free_bytes or None
        return Setup(
            model=self.config.model.name,
            random_weights=is_synthetic(self.model.header),
            host=host_for(self.config.hardware),
            profile=self.config.profile,
            build=str(self.build.directory),
            kv_type=self.config.kv.label,
            load_seconds=self.load_seconds,
            memory=Memory(planned_bytes=planned, used_bytes=used),
            bandwidth=self.bandwidth,
            split=[PartLayers(device=part.device.label, layers=len(part.layers)) for part, _ in self.build.parts],
        )


@contextmanager
def load_subject(config: Config, users: int, kv_tokens: int, *, remedy: str) -> Iterator[Subject]:
    """Loads the model with room for `users` sequences and `kv_tokens` in all. `remedy` is advice if they do not fit."""
    hardware = config.hardware
    _require_device(hardware)
    (require_split_working if config.split.devices else require_working)(config)
    device = device_at(hardware, index := main_index(config))
    model = fetch_weights(config)
    config = resolve_memory(network_of(model.header), config, usable_bytes(config, device))
    build = build_model(model.header, config)
    bandwidth = _bandwidth(hardware) if len({part.device.id for part, _ in build.parts}) < 2 else None
    device = require_runnable(build.manifest, build.toolkit, device=index)
    free_bytes = device.free_bytes
    plan = _plan(build.manifest, config, users, kv_tokens, usable_bytes(config, device), remedy)
    began = time.perf_counter()
    with start_runner(build, _steady(config), model, plan) as runner:
        decoder = open_decoder(runner, _steady(config))
        yield Subject(config, model, build, plan, runner, decoder, bandwidth, time.perf_counter() - began, free_bytes)


def measure_speed(config: Config) -> SpeedResult:
    workload = _workload(config)
    _require_device(config.hardware)  # before llama.cpp's timer is compiled
    timer = find_timer(config) if config.bench.llama_cpp else None
    users, remedy = workload.users, "lower bench.context, bench.users or bench.repeats"
    with load_subject(config, users, _kv_tokens(workload, config), remedy=remedy) as subject:
        notice("Timing luce.")
        config, decoder = subject.config, subject.decoder
        flags = placement_flags(subject.model.header, config, subject.plan) if timer else []
        stopwatch = Stopwatch(subject.runner, users)
        stopwatch.prefill(workload.context)
        ours = stopwatch.run(workload)
        setup, breakdowns = subject.setup(), []
        for size in config.bench.kernel_tokens:
            stopwatch.fill(workload.context)
            breakdowns.append(breakdown_of(subject, stopwatch, workload, size))
        stopwatch.release()
        speculation = time_speculation(decoder, workload, config) if isinstance(decoder, BlockSpeculator) else None
    theirs = time_llama_cpp(timer, subject.model.path, workload, config, flags) if timer else None

    tokens = workload.context * users
    prefill = Prefill(
        tokens=tokens,
        tokens_per_second=tokens / median(ours.prefill_ms) * 1e3,
        llama_cpp_tokens_per_second=tokens / median(theirs.prefill_ms) * 1e3 if theirs else None,
    )
    steps = [
        step_of(subject, users, size, workload.middle_context(size), ours.step_ms[size], theirs)
        for size in workload.step_tokens
    ]
    return SpeedResult(
        **dict(setup),
        users=users,
        prefill=prefill,
        steps=steps,
        breakdowns=breakdowns,
        speculation=speculation,
        llama_cpp_flags=flags,
    )


def _require_device(hardware: HardwareConfig) -> Device:
    if (device := device_for(hardware)) is None:
        raise LuceError(f"cannot time {hardware.name}: no {hardware.backend.upper()} GPU found; leave out hardware=")
    return device


def _steady(config: Config) -> Config:
    """Expert usage counts are not saved, because random tokens would skew them."""
    return replace(steady_drafting(config), experts=replace(config.experts, save_counts=False))


def _workload(config: Config) -> Workload:
    bench, batch = config.bench, config.batch
    limit, cap = min(("batch.outputs", batch.outputs), ("batch.tokens", batch.tokens), key=lambda pair: pair[1])
    sizes = tuple(size for size in dict.fromkeys(bench.tokens) if size * bench.users <= cap)
    if too_large := sorted(set(bench.tokens) - set(sizes)):
        cause = f"bench.tokens={','.join(map(str, too_large))} with bench.users={bench.users} exceeds {limit}={cap}"
        remedy = f"set {limit}={too_large[-1] * bench.users}"
        if not sizes:
            raise LuceError(f"{cause}; {remedy}")
        notice(f"{cause}, and is left out; to include it, {remedy}.")
    if (largest := max(bench.kernel_tokens, default=0)) * bench.users > batch.tokens:
        raise LuceError(f"bench.kernel_tokens={largest} with bench.users={bench.users} exceeds batch.tokens; lower it")
    return Workload(sizes, bench.context, bench.users, bench.warmup, bench.repeats)


def _bandwidth(hardware: HardwareConfig) -> Bandwidth | None:
    if hardware.bandwidth_gbs:
        return Bandwidth(gbs=hardware.bandwidth_gbs, source="rated")
    if hardware.backend is Backend.cpu:
        return Bandwidth(gbs=measure_read_gbs(hardware.compute_units), source="measured")
    return None


def _kv_tokens(workload: Workload, config: Config) -> int:
    longest = max(workload.longest(), workload.context + max(config.bench.kernel_tokens, default=0))
    if config.draft.kind.has_weights:
        longest = max(longest, workload.context + longest_reply(workload, config) + PAGE_TOKENS)
    return workload.users * round_up(longest, PAGE_TOKENS)


def _plan(manifest: Manifest, config: Config, users: int, needed: int, free_bytes: int, remedy: str) -> MemoryPlan:
    """Plans only the `needed` tokens of KV cache, unless `kv.context` asks for more."""
    kv = replace(config.kv, context=max(needed, config.kv.context or 0))
    serve = replace(config.serve, max_running=users)
    plan = plan_memory(manifest, replace(config, kv=kv, serve=serve), free_bytes)
    if plan.largest_context and needed > plan.largest_context:
        cause = f"the benchmark needs a cache of {needed} tokens, and {plan.largest_context} fit"
        raise LuceError(f"{cause}; {remedy}")
    if plan.slots < users:
        raise LuceError(f"the device has room for the state of {plan.slots} users; time fewer users")
    plan.require_fit()
    return plan


def step_of(
    subject: Subject, users: int, size: int, context: int, samples_ms: list[float], theirs: Times | None = None
) -> Step:
    ms, bandwidth = median(samples_ms), subject.bandwidth
    traffic = subject.traffic(context, users)
    return Step(
        rows=size,
        context=context,
        ms=ms,
        samples_ms=samples_ms,
        tokens_per_second=size * users / ms * 1e3,
        read_bytes=traffic,
        gbs=traffic.total / ms / 1e6,
        share_of_limit=bandwidth.floor_ms(traffic.total) / ms if bandwidth else None,
        llama_cpp_ms=median(theirs.step_ms[size]) if theirs else None,
    )


def breakdown_of(subject: Subject, stopwatch: Stopwatch, workload: Workload, size: int) -> Breakdown:
    """The stopwatch's sequences must hold the workload's context."""
    manifest, bandwidth = subject.build.manifest, subject.bandwidth
    kernels = [
        KernelTime(
            **kernel.model_dump(),
            ms=ms,
            floor_ms=bandwidth.floor_ms(kernel.weight_bytes) if bandwidth else None,
        )
        for kernel, ms in zip(manifest.kernels, stopwatch.kernels(size, KERNEL_REPEATS), strict=True)
        if ms
    ]
    traffic = subject.traffic(workload.context, workload.users)
    return Breakdown(
        rows=size,
        kernels=sorted(kernels, key=lambda kernel: -kernel.ms),
        cache_floor_ms=bandwidth.floor_ms(traffic.kv + traffic.state) if bandwidth else None,
    )
