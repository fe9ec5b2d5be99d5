"""From a config to a loaded Runner, in two halves: the server prepares once, and each engine process loads."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from luce.build.builder import Build, build_model
from luce.build.runnable import require_runnable
from luce.codegen.extensions import hooks
from luce.conf import detect
from luce.conf.detect.device import GIB
from luce.conf.hardware_schema import Backend
from luce.conf.other_device import index_of
from luce.conf.schema import Config
from luce.engine.decoding import Decoder
from luce.engine.library import NativeError
from luce.engine.memory import MemoryPlan, plan_memory, settle_memory
from luce.engine.prefixes.cache import PrefixCache
from luce.engine.prefixes.files import Files, prefixes_folder
from luce.engine.relevance import Rankings, Scorer
from luce.engine.runner import Runner, Weights, check_tensors
from luce.engine.scheduler import Scheduler
from luce.engine.self_test import require_self_test
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf_file import ModelFile
from luce.models.sources import fetch, header_for


@dataclass(frozen=True)
class Prepared:
    """All that another process needs to load the model."""

    config: Config
    build: Build
    weights: Path

    @property
    def identity(self) -> str:
        """Names all that a cached prefix depends on beside its tokens: the build, the weights and the drafter."""
        stat = self.weights.stat()
        parts = (self.build.directory.name, str(self.weights), stat.st_size, stat.st_mtime_ns, self.config.draft)
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def prepare(config: Config) -> tuple[Prepared, ModelFile]:
    """Fetches and builds what is missing. The build is for the file's tensors, whatever the config lists."""
    _refuse_hopeless(config)
    weights = fetch_weights(config)
    settle_memory(network_of(weights.header), config, usable_bytes(config))
    return Prepared(config, build_model(weights.header, config), weights.path), weights


def fetch_weights(config: Config) -> ModelFile:
    """The model's file. An optimization's `decode.fetch(config, network)` brings what else its build is made from."""
    weights = fetch(config.model)
    for fetch_more in hooks("decode", "fetch"):
        fetch_more(config, network_of(weights.header))
    return weights


def load_runner(build: Build, config: Config, weights: Weights) -> tuple[Runner, MemoryPlan]:
    """Checks that the device can run the build, has room for it and computes it rightly, then loads."""
    device = require_runnable(build.manifest, build.toolkit)
    plan = plan_memory(build.manifest, config, usable_bytes(config))
    plan.require_fit()
    if device.backend is not Backend.cpu:
        require_self_test(build, network_of(weights.header), config.kv, device)
    try:
        return start_runner(build, config, weights, plan), plan
    except NativeError as error:
        raise LuceError(f"cannot load the model: {error}; lower kv.context, or run `luce check`") from error


def start_runner(build: Build, config: Config, weights: Weights, plan: MemoryPlan) -> Runner:
    """An optimization's `decode.attach(runner, config, weights)` sees the runner before it is loaded."""
    check_tensors(build.manifest, weights.header)
    runner = Runner(build, None, pages=plan.pages, slots=plan.slots, threads=config.hardware.units, berths=plan.berths)
    with ExitStack() as on_failure:
        on_failure.enter_context(runner)
        for attach in hooks("decode", "attach"):
            attach(runner, config, weights)
        runner.load(weights)
        on_failure.pop_all()
    return runner


def open_beside(build: Build, config: Config, weights: Weights, device: str | None, pages: int, slots: int) -> Runner:
    """For a drafter or scorer, with its own `config`. One on the model's device is in the model's memory plan."""
    index, sizes = index_of(device), build.manifest.sizes
    if device:
        found, needed = require_runnable(build.manifest, build.toolkit, device=index), sizes.total(pages, slots)
        if needed > found.free_bytes:
            cause = f"{device} has {found.free_bytes / GIB:.2f} GiB free, and is given {needed / GIB:.2f} GiB to hold"
            raise LuceError(f"{cause}; choose another device, or lower kv.context")
    return Runner(build, weights, pages=pages, slots=slots, threads=config.hardware.units, device=index)


def open_runner(config: Config, weights: Weights) -> Runner:
    """Builds, plans and loads."""
    return load_runner(build_model(weights.header, config), config, weights)[0]


def open_decoder(runner: Runner, config: Config) -> Decoder:
    """An optimization's `decode.open_decoder(runner, config)` gives a Decoder, or None when it is turned off."""
    decoders = (open_own(runner, config) for open_own in hooks("decode", "open_decoder"))
    return next(filter(None, decoders), None) or Decoder(runner)


def open_scorer(config: Config) -> Scorer | None:
    """An optimization's `decode.open_scorer(config)` gives one, or None when nothing needs it."""
    return next(filter(None, (open_own(config) for open_own in hooks("decode", "open_scorer"))), None)


def open_scheduler(runner: Runner, config: Config, prefixes: PrefixCache | None = None) -> Scheduler:
    """An optimization's `decode.open_keeper(runner, prefixes, rankings, config)` gives a Keeper, or None."""
    rankings = None
    if scorer := open_scorer(config):
        runner.companions.callback(scorer.close)
        rankings = Rankings(scorer)
    keepers = (open_own(runner, prefixes, rankings, config) for open_own in hooks("decode", "open_keeper"))
    return Scheduler(
        runner,
        shared_rows=config.serve.shared_prefill_rows,
        decoder=open_decoder(runner, config),
        prefixes=prefixes,
        keeper=next(filter(None, keepers), None),
        rankings=rankings,
    )


def open_prefix_cache(runner: Runner, prepared: Prepared) -> PrefixCache | None:
    """A runner can have only one."""
    settings = prepared.config.prefix_cache
    files = Files(prefixes_folder()) if settings.disk_gb else None
    return None if settings.is_off else PrefixCache(runner, settings, prepared.identity, files)


def usable_bytes(config: Config) -> int:
    device = detect.devices(config.hardware.backend)[0]
    return min(device.free_bytes, int(config.hardware.memory_gib * GIB) or device.free_bytes)


def _refuse_hopeless(config: Config) -> None:
    """What can be known before many gigabytes are downloaded. An optimization adds `decode.check(config, network)`."""
    hardware = config.hardware
    devices = detect.devices(hardware.backend)
    if not devices:
        absent = f"hardware={hardware.name} needs a {hardware.backend.upper()} GPU, and none answers"
        raise LuceError(f"{absent}; run `luce check`, or use hardware=auto")
    header = header_for(config.model)
    for check in hooks("decode", "check"):
        check(config, network_of(header))
    experts = (tensor.nbytes for tensor in header.tensors.values() if len(tensor.shape) == 3)
    weights, memory = header.nbytes - (0 if config.experts.tiered is False else sum(experts)), devices[0].total_bytes
    if weights > memory:
        sizes = f"its weights take {weights / GIB:.2f} GiB, and {devices[0].name} has {memory / GIB:.2f} GiB"
        raise LuceError(f"the model does not fit: {sizes}; use a smaller model or quant")
