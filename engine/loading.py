"""From a config to a loaded Runner, in two halves: the server prepares once, and each engine process loads."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from luce.build.builder import Build, build_model
from luce.build.runnable import require_runnable
from luce.codegen.extensions import hooks
from luce.conf import detect
from luce.conf.detect.device import GIB, Device
from luce.conf.hardware_schema import Backend
from luce.conf.schema import Config
from luce.engine.decoding import Decoder
from luce.engine.library import NativeError
from luce.engine.memory import MemoryPlan, plan_memory, settle_kv_type
from luce.engine.prefixes.cache import PrefixCache
from luce.engine.prefixes.files import Files, prefixes_folder
from luce.engine.relevance import Rankings, Scorer
from luce.engine.runner import Runner, Weights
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
    settle_kv_type(
        network_of(weights.header), config, _usable_bytes(config, detect.devices(config.hardware.backend)[0])
    )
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
    plan = plan_memory(build.manifest, config, _usable_bytes(config, device))
    plan.require_fit()
    if device.backend is not Backend.cpu:
        require_self_test(build, network_of(weights.header), config.kv, device)
    try:
        return Runner(build, weights, pages=plan.pages, slots=plan.slots, threads=config.hardware.units), plan
    except NativeError as error:
        raise LuceError(f"cannot load the model: {error}; lower kv.context, or run `luce check`") from error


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


def _usable_bytes(config: Config, device: Device) -> int:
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
    weights, memory = header.nbytes, devices[0].total_bytes
    if weights > memory:
        sizes = f"its weights take {weights / GIB:.2f} GiB, and {devices[0].name} has {memory / GIB:.2f} GiB"
        raise LuceError(f"the model does not fit: {sizes}; use a smaller model or quant")
