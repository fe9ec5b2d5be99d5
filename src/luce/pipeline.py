"""Generates, plans, builds and loads a model with every optimization applied.

Only this module finds the folders of `luce.optimizations`.
It passes their hooks down as arguments, so codegen and the engine never import an optimization.
"""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TypeVar

import luce.optimizations
from luce.build.builder import Build, build
from luce.codegen import generate as codegen
from luce.codegen.extensions import Passes
from luce.codegen.formats import require_supported
from luce.codegen.manifest import Manifest
from luce.codegen.program import Program
from luce.codegen.project import Project
from luce.compat.released.hook_modules import from_hook_modules
from luce.conf.detect.device import Device
from luce.conf.fallback_draft import fallback_drafts
from luce.conf.schema import Config
from luce.conf.schema.draft import DraftConfig, DraftKind
from luce.conf.split import main_index
from luce.engine.prefixes.cache import PrefixCache
from luce.engine.runtime.executor import Executor
from luce.engine.runtime.library import NativeError
from luce.engine.runtime.runner import Runner, Weights
from luce.engine.scheduling.decoding import Decoder
from luce.engine.scheduling.encodings import ImageEncoder
from luce.engine.scheduling.relevance import Rankings, Scorer
from luce.engine.scheduling.scheduler import Scheduler
from luce.engine.startup import loading, memory
from luce.engine.startup.checks import require_host_memory
from luce.engine.startup.images import ImageSetup, open_encoder, plan_with_encoder
from luce.engine.startup.loading import LoadedEngine, Prepared
from luce.engine.startup.memory import MemoryPlan
from luce.engine.startup.memory_resolver import MemoryResolver
from luce.engine.startup.self_test.drafting import DrafterCase
from luce.engine.startup.split.memory import plan_split_memory
from luce.engine.startup.split.resolver import SplitResolver, usable_gpus
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.gguf.header import Header
from luce.models.network import Network
from luce.models.ops.moe import Route
from luce.models.sources.resolve import awaits_download
from luce.optimizations.interface import Optimization
from luce.progress import notice

Hook = TypeVar("Hook")
Opened = TypeVar("Opened")


def find_optimizations() -> dict[str, Optimization]:
    """Returns the optimizations by folder name, in alphabetical order, which is the order that their hooks run in."""
    folders = sorted(found.name for found in pkgutil.iter_modules(luce.optimizations.__path__) if found.ispkg)
    return {folder: _optimization_in(f"{luce.optimizations.__name__}.{folder}") for folder in folders}


def generate(network: Network, config: Config) -> Project:
    return codegen.generate_project(network, _with_layers(network, config), _passes())


def program_of(network: Network, config: Config) -> Program:
    return codegen.program_of(network, config, _passes())


def plan_manifest(network: Network, config: Config) -> Manifest:
    """Returns the sizes and limits that a build would have. It needs neither the weights nor a compiler."""
    return codegen.plan_manifest(network, _with_layers(network, config), _passes())


def build_model(header: Header, config: Config) -> Build:
    return build(generate(network_of(header), config), config)


def plan_memory(manifest: Manifest, config: Config, free_bytes: int | None = None) -> MemoryPlan:
    """Plans for `free_bytes`, or else for `hardware.memory_gib`. The plan may not fit: see `require_fit`."""
    if manifest.parts:
        return plan_split_memory(manifest, config, free_bytes, _plan_device)
    return _plan_device(manifest, config, free_bytes, is_main=True)


def memory_resolver(network: Network, free_bytes: int | None = None, *, quiet: bool = False) -> MemoryResolver:
    """Deciding the settings comes back to the same configs, so a resolver plans each of them only once."""
    manifests: dict[str, Manifest] = {}

    def manifest_for(config: Config) -> Manifest:
        if (key := repr(config)) not in manifests:
            manifests[key] = plan_manifest(network, config)
        return manifests[key]

    return MemoryResolver(network, manifest_for, partial(plan_memory, free_bytes=free_bytes), quiet)


def resolve_memory(network: Network, config: Config, free_bytes: int | None = None, *, quiet: bool = False) -> Config:
    """Returns a copy of the config in which the settings that depend on the device's memory are decided."""
    return _resolved(_split_resolver(network, free_bytes), config, quiet=quiet)


def resolved_manifest(network: Network, config: Config) -> tuple[Config, Manifest]:
    """Quietly does what `resolve_memory` and then `plan_manifest` do, without planning the result again."""
    resolver = _split_resolver(network)
    config = _resolved(resolver, config, quiet=True)
    return config, resolver.memory.plan_manifest(config)


def require_quant_types(network: Network) -> None:
    """Refuses a model with a tensor type that no kernel reads."""
    integer_tables = {route.token_table for route in network.find(Route)}
    for tensor in sorted(network.weights - integer_tables, key=lambda tensor: tensor.name):
        require_supported(tensor, packed=True)


def fetch_weights(config: Config, device: Device | None = None) -> ModelFile:
    """Fetches the model, and whatever the optimizations need. Refuses first what cannot run, or cannot fit `device`."""
    checks, downloads = _hooks(lambda each: each.check), _hooks(lambda each: each.fetch)
    checks.insert(0, lambda _, network: require_quant_types(network))
    may_split = config.split.devices or usable_gpus(config)
    if device and (may_split or awaits_download(config.model)):
        checks.append(partial(_require_fit, free_bytes=loading.usable_bytes(config, device)))
    return loading.check_and_fetch(config, None if may_split else device, checks=checks, downloads=downloads)


def fetch_with_usable_drafter(config: Config, device: Device | None = None) -> tuple[Config, ModelFile]:
    """Does what `fetch_weights` does, but leaves out an optional drafter that fails. Returns the config to run."""
    try:
        return config, fetch_weights(config, device)
    except LuceError as error:
        if not _has_optional_drafter(config):
            raise
        cause = str(error)
    config = _without_drafter(config)
    weights = fetch_weights(config, device)  # this raises again if the model itself is the cause
    notice(f"Using draft={config.draft.name}: {cause}")
    return config, weights


def prepare(config: Config, *, device: int = 0, images: bool = False) -> tuple[Prepared, ModelFile]:
    """Fetches and builds what is missing. Load the result with `Prepared.config`, which is the resolved config.

    The build follows the file's tensor table, whatever shapes the config lists.
    `device` is an index among the devices of the config's back end.
    With `images`, the projector is fetched and its encoder is built too, if the model has one.
    """
    config, device = loading.on_working_device(config, device)
    found = loading.device_at(config.hardware, device)
    config, weights = fetch_with_usable_drafter(config, found)
    setup, free_bytes = ImageSetup(config, weights.header) if images else None, loading.usable_bytes(config, found)
    resolved = resolve_memory(network_of(weights.header), setup.config if setup else config, free_bytes)
    prepared = Prepared(resolved, build_model(weights.header, resolved), weights.path, device)
    if setup:
        prepared = setup.add_to(prepared, plan_memory(prepared.build.manifest, resolved, free_bytes))
    return prepared, weights


def drafter_cases(network: Network, config: Config) -> Iterator[DrafterCase]:
    """Yields the self-test's cases for the config's drafter. It reads nothing until the first is asked for."""
    for hook in _hooks(lambda each: each.self_test):
        yield from hook(config, network)


def load_runner(build: Build, config: Config, weights: Weights, *, device: int = 0) -> tuple[Runner, MemoryPlan]:
    """Checks that the device can run the build, has room for it and passes the self-test. Then loads the model."""
    drafters, device = drafter_cases(network_of(weights.header), config), main_index(config, device)
    plan = loading.check_device(build, config, weights.header, plan_memory, device, drafters)
    try:
        return start_runner(build, config, weights, plan, device=device), plan
    except NativeError as error:
        raise LuceError(f"cannot load the model: {error}; lower kv.context, or run `luce check`") from error


def start_runner(build: Build, config: Config, weights: Weights, plan: MemoryPlan, *, device: int = 0) -> Runner:
    """Loads the model under the caller's own plan, with no check of the device."""

    all_pages = plan.pages + plan.slots * build.manifest.sizes.slot_pages

    def open_draft_executor() -> Executor | None:
        return _exclusive(
            "draft executor",
            lambda each: each.open_draft_executor,
            lambda hook: hook(config, weights, all_pages, plan.slots),
        )

    before_load, device = _hooks(lambda each: each.before_load), main_index(config, device)
    return loading.open_runner(
        build, config, weights, plan, device=device, open_draft_executor=open_draft_executor, before_load=before_load
    )


def open_decoder(runner: Runner, config: Config) -> Decoder:
    decoder = _exclusive("decoder", lambda each: each.open_decoder, lambda hook: hook(runner, config))
    return decoder or Decoder(runner)


def open_scorer(config: Config) -> Scorer | None:
    """Returns None when no feature needs a scorer."""
    return _exclusive("scorer", lambda each: each.open_scorer, lambda hook: hook(config))


def open_scheduler(
    runner: Runner, config: Config, prefixes: PrefixCache | None = None, encoder: ImageEncoder | None = None
) -> Scheduler:
    rankings = None
    if scorer := open_scorer(config):
        runner.exit_stack.callback(scorer.close)
        rankings = Rankings(scorer)
    kv_manager = _exclusive(
        "KV cache manager", lambda each: each.open_kv_manager, lambda hook: hook(runner, prefixes, rankings, config)
    )
    return Scheduler(
        runner,
        prefill_chunk_tokens=config.serve.prefill_chunk_tokens,
        decoder=open_decoder(runner, config),
        prefixes=prefixes,
        kv_manager=kv_manager,
        rankings=rankings,
        encoder=encoder,
    )


def load_engine(prepared: Prepared) -> LoadedEngine:
    """Loads all that an engine process serves with. Give this function to `EngineProcess`."""
    runner, plan = load_runner(prepared.build, prepared.config, ModelFile(prepared.weights), device=prepared.device)
    prefixes, encoder = loading.open_prefix_cache(runner, prepared), open_encoder(runner, prepared, plan)
    scheduler = open_scheduler(runner, prepared.config, prefixes, encoder)
    return LoadedEngine(runner, scheduler, plan_with_encoder(prepared, plan))


def _plan_device(manifest: Manifest, config: Config, free_bytes: int | None, is_main: bool) -> MemoryPlan:
    """Of a split model's devices, only the main one holds anything beside its layers."""
    scorer_bytes = sum(size(config) for size in _hooks(lambda each: each.scorer_bytes)) if is_main else 0
    return memory.plan_device_memory(manifest, config, free_bytes, scorer_bytes=scorer_bytes)


def _split_resolver(network: Network, free_bytes: int | None = None) -> SplitResolver:
    quiet_memory = memory_resolver(network, free_bytes, quiet=True)
    return SplitResolver(quiet_memory, partial(program_of, network), free_bytes, quiet=True)


def _resolved(resolver: SplitResolver, config: Config, *, quiet: bool) -> Config:
    def fits(candidate: Config) -> bool:
        return not _resolved_plan(resolver, candidate).problem

    if _has_optional_drafter(config) and not fits(config) and fits(smaller := _without_drafter(config)):
        if not quiet:
            notice(f"Using draft={smaller.draft.name}, because the model does not fit with draft={config.draft.name}.")
        config = smaller
    config = replace(resolver, quiet=quiet).resolve(config)
    return replace(resolver.memory, quiet=quiet).resolve(config)


def _with_layers(network: Network, config: Config) -> Config:
    """A split that `resolve_memory` has not decided is planned for the devices' rated memory."""
    return _split_resolver(network).with_layers(config)


def _has_optional_drafter(config: Config) -> bool:
    return config.draft.optional and config.draft.kind.has_weights


def _without_drafter(config: Config) -> Config:
    """Returns a copy that uses n-gram lookup where that is no slower, and otherwise plain decoding."""
    kinds = [] if config.ddtree.chain else fallback_drafts(config)
    kind = kinds[0] if kinds else DraftKind.none
    draft = DraftConfig(name=kind.value, kind=kind, lookup=config.draft.lookup, optional=bool(kinds))
    return replace(deepcopy(config), draft=draft, choices=config.choices | {"draft": kind.value})


def _require_fit(config: Config, network: Network, free_bytes: int) -> None:
    plan = _resolved_plan(_split_resolver(network, free_bytes), config)
    plan.require_fit()
    require_host_memory(config, plan.expert_slots)


def _resolved_plan(resolver: SplitResolver, config: Config) -> MemoryPlan:
    memory = resolver.memory
    resolved = memory.resolve(resolver.resolve(config))
    return memory.plan_memory(memory.plan_manifest(resolved), resolved)


def _optimization_in(package: str) -> Optimization:
    if not find_spec(f"{package}.plugin"):
        return from_hook_modules(package)
    optimization = getattr(import_module(f"{package}.plugin"), "OPTIMIZATION", None)
    if not isinstance(optimization, Optimization):
        raise LuceError(f"{package}.plugin defines no optimization; add OPTIMIZATION = Optimization(...) to it")
    return optimization


def _hooks(select: Callable[[Optimization], Hook | None]) -> list[Hook]:
    return [hook for optimization in find_optimizations().values() if (hook := select(optimization))]


def _passes() -> Passes:
    return Passes(program=_hooks(lambda each: each.extend_program), gpu=_hooks(lambda each: each.extend_gpu))


def _exclusive(
    what: str, select: Callable[[Optimization], Hook | None], call: Callable[[Hook], Opened | None]
) -> Opened | None:
    """Returns what one optimization opens, or None if none does. If two do, it closes both and raises."""
    opened: dict[str, Opened] = {}
    with ExitStack() as on_failure:
        for name, optimization in find_optimizations().items():
            if (hook := select(optimization)) and (result := call(hook)) is not None:
                opened[name] = result
                if close := getattr(result, "close", None):
                    on_failure.callback(close)
        if len(opened) > 1:
            raise LuceError(f"the optimizations {' and '.join(opened)} each supply a {what}; turn on only one")
        on_failure.pop_all()
    return next(iter(opened.values()), None)
