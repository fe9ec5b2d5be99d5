"""The steps from a config to a loaded Runner. `luce.pipeline` joins them, and passes in the optimizations' hooks.

The server prepares a model once, and each engine process loads it.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from luce.build.builder import Build
from luce.build.checks import require_working
from luce.build.runnable import require_runnable
from luce.codegen.manifest import Manifest
from luce.conf import detect
from luce.conf.detect.device import GIB, Device
from luce.conf.devices import main_position
from luce.conf.other_device import index_of, on_device
from luce.conf.peer import peer_of
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend, HardwareConfig
from luce.conf.split import Part, config_on, main_index, split_devices
from luce.engine.experts.usage import open_placer
from luce.engine.images.encoder_build import PreparedEncoder
from luce.engine.prefixes.cache import PrefixCache
from luce.engine.prefixes.files import DiskStore, prefixes_folder
from luce.engine.runtime.executor import Executor, Weights, check_tensors
from luce.engine.runtime.runner import Runner
from luce.engine.runtime.split_executor import PartExperts
from luce.engine.scheduling.scheduler import Scheduler
from luce.engine.startup.checks import require_device, require_features, require_host_memory, require_room_for_weights
from luce.engine.startup.memory import MemoryPlan
from luce.engine.startup.self_test import require_self_test
from luce.engine.startup.self_test.drafting import DrafterCase
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.gguf.header import Header
from luce.models.network import Network
from luce.models.sources.resolve import checked_header, fetch, header_for
from luce.models.text.chat import read_template
from luce.models.vision.processor import ImageProcessor
from luce.progress import notice_once

# A model of up to this size answers at a bearable speed on a CPU.
MAX_CPU_FALLBACK_BYTES = 2 * GIB

ModelHook = Callable[[Config, Network], None]
LoadHook = Callable[[Runner, Config, Weights], None]


@dataclass(frozen=True)
class Prepared:
    """All that another process needs to load the model. `device` is an index among the back end's devices."""

    config: Config
    build: Build
    weights: Path
    device: int = 0
    # A model that takes images has both of these. Otherwise `no_images` may say why it does not.
    encoder: PreparedEncoder | None = None
    image_processor: ImageProcessor | None = None
    no_images: str = ""

    @property
    def identity(self) -> str:
        """A hash of what a cached prefix depends on beside its tokens: the build, weights, drafter and encoder."""
        draft, files = self.config.draft, [self.weights]
        if draft.source and os.path.isfile(draft.source):  # noqa: PTH113 (never raises)
            files.append(Path(draft.source))
        stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        parts = (self.build.directory.name, stamps, draft, *(own.directory.name for _, own in self.build.parts))
        encoder = (self.encoder.identity,) if self.encoder else ()
        return hashlib.sha256(ascii((*parts, *encoder)).encode()).hexdigest()[:32]


class LoadedEngine(NamedTuple):
    runner: Runner
    scheduler: Scheduler
    plan: MemoryPlan


EngineLoader = Callable[[Prepared], LoadedEngine]


def device_at(hardware: HardwareConfig, index: int) -> Device:
    if index == 0:
        return require_device(hardware)
    present = detect.devices(hardware.backend)
    if not 0 <= index < len(present):
        raise LuceError(f"this machine has no device {hardware.backend}:{index}; `luce check` lists its devices")
    return present[index]


def on_working_device(config: Config, index: int) -> tuple[Config, int]:
    """Checks the compilers and the driver, and returns the config and the device's index to go on with.

    Where `hardware=auto` has chosen a GPU that cannot be used, a small model moves to the CPU.
    """
    if config.split.devices:
        require_split_working(config)
        return config, main_index(config)
    device = device_at(config.hardware, index)
    try:
        require_working(config, index)
    except LuceError as error:
        if device.backend is Backend.cpu:
            raise
        problem = f"{device.name} cannot be used: {error}"
        if config.choices.get("hardware") != "auto" or header_for(config.model).nbytes > MAX_CPU_FALLBACK_BYTES:
            raise LuceError(problem) from error
        on_cpu = replace(on_device(config, "cpu", "hardware"), choices=config.choices)
        require_working(on_cpu)
        notice_once(f"Using the CPU, because {problem}.")
        return on_cpu, 0
    return config, index


def require_split_working(config: Config) -> None:
    """Raises unless this machine has every device of `split.devices`, and can build for each."""
    devices = split_devices(config)
    for device in devices:
        device.require_present()
    main = devices[main_position(devices)]
    for device in devices:
        require_working(config_on(config, device, main), device.index)


def usable_bytes(config: Config, device: Device) -> int:
    """Returns the device's free memory, capped by `hardware.memory_gib`."""
    return min(device.free_bytes, int(config.hardware.memory_gib * GIB) or device.free_bytes)


def check_and_fetch(
    config: Config, device: Device | None, *, checks: Sequence[ModelHook], downloads: Sequence[ModelHook]
) -> ModelFile:
    """Runs every check on the model's header alone, and only then downloads the model and what else it needs."""
    if config.model.chat_template:
        read_template(config.model.chat_template)
    if peer := peer_of(config):
        peer.device.require_present()
        require_working(peer.config, peer.device.index)
    header = checked_header(config.model)
    network = network_of(header)
    require_features(network, config)
    for check in checks:
        check(config, network)
    if device:
        require_room_for_weights(header, config, device)
    weights = fetch(config.model)
    network = network_of(weights.header)
    for download in downloads:
        download(config, network)
    return weights


def check_device(
    build: Build,
    config: Config,
    header: Header,
    plan_memory: Callable[[Manifest, Config, int], MemoryPlan],
    index: int,
    drafters: Iterable[DrafterCase] = (),
) -> MemoryPlan:
    """Raises unless the device can run the build, has room for it and passes the self-test. Returns the plan."""
    for part, own in build.parts:
        require_runnable(own.manifest, own.toolkit, device=part.device.index)
    if build.peer:
        peer, own = build.peer
        require_runnable(own.manifest, own.toolkit, device=peer.device.index)
    device = require_runnable(build.manifest, build.toolkit, device=index)
    plan = plan_memory(build.manifest, config, usable_bytes(config, device))
    plan.require_fit()
    require_host_memory(config, plan.expert_slots)
    if device.backend is not Backend.cpu:
        require_self_test(build, network_of(header), config.kv, device, index, drafters=drafters, slots=plan.slots)
    return plan


def open_runner(
    build: Build,
    config: Config,
    weights: Weights,
    plan: MemoryPlan,
    *,
    device: int = 0,
    open_draft_executor: Callable[[], Executor | None] = lambda: None,
    before_load: Sequence[LoadHook] = (),
) -> Runner:
    """Opens the executors that the plan describes, and loads the model's weights."""
    check_tensors(build.manifest, weights.header)
    runner = Runner(
        build,
        None,
        pages=plan.pages,
        slots=plan.slots,
        threads=config.hardware.compute_units,
        device=device,
        expert_slots=plan.expert_slots,
        placement=partial(open_placer, config, weights.header),
        draft_executor=open_draft_executor(),
        part_experts=[
            PartExperts(own.plan.expert_slots, partial(open_placer, _counting_alone(part), weights.header))
            for (part, _), own in zip(build.parts, plan.split, strict=True)
        ],
    )
    with ExitStack() as on_failure:
        on_failure.enter_context(runner)
        for hook in before_load:
            hook(runner, config, weights)
        runner.load(weights)
        on_failure.pop_all()
    return runner


def _counting_alone(part: Part) -> Config:
    """Each part of a split model saves the usage counts of its own experts, under a name of its own."""
    model = replace(part.config.model, name=f"{part.config.model.name}, layers {part.layers.start}-{part.layers[-1]}")
    return replace(part.config, model=model, profile=None)


def open_auxiliary_runner(
    build: Build, config: Config, weights: Weights, device: str | None, pages: int, slots: int
) -> Runner:
    """Loads a second model with sequences of its own, such as a scorer. `config` is that model's."""
    index = _check_auxiliary_device(build, device, pages, slots)
    return Runner(build, weights, pages=pages, slots=slots, threads=config.hardware.compute_units, device=index)


def open_auxiliary_executor(
    build: Build, config: Config, weights: Weights, device: str | None, pages: int, slots: int
) -> Executor:
    """Loads a second build that serves the target's sequences, such as a remote drafter. `config` is that build's."""
    index = _check_auxiliary_device(build, device, pages, slots)
    with ExitStack() as on_failure:
        executor = Executor(build, pages=pages, slots=slots, threads=config.hardware.compute_units, device=index)
        on_failure.enter_context(executor).load(weights)
        on_failure.pop_all()
    return executor


def _check_auxiliary_device(build: Build, device: str | None, pages: int, slots: int) -> int:
    """Raises unless `device` can run and hold a drafter's or a scorer's build. Returns the device's index.

    None stands for the model's own device, whose memory plan already counts the build.
    """
    index = index_of(device)
    if device:
        free = require_runnable(build.manifest, build.toolkit, device=index).free_bytes
        needed = build.manifest.sizes.total(pages, slots)
        if needed > free:
            cause = f"{device} has {free / GIB:.2f} GiB free, and is given {needed / GIB:.2f} GiB to hold"
            raise LuceError(f"{cause}; choose another device, or lower kv.context")
    return index


def open_prefix_cache(runner: Runner, prepared: Prepared) -> PrefixCache | None:
    """Returns None when the config turns the cache off. A runner can have only one prefix cache."""
    settings = prepared.config.prefix_cache
    files = DiskStore(prefixes_folder()) if settings.disk_gb else None
    return None if settings.is_off else PrefixCache(runner, settings, prepared.identity, files)
