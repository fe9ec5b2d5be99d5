"""Finds out whether a model's weights are on this machine, and whether the model fits the hardware."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from luce.cli.forked_map import forked_map
from luce.conf import files, groups
from luce.conf.detect.cpu import usable_cores
from luce.conf.last_model import last_model
from luce.conf.ollama_names import is_ollama_name, ollama_names
from luce.conf.schema import Config
from luce.conf.schema.draft import DraftKind
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.sources.hub import DRAFTERS, MODEL, QUANT_IN_NAME, HubError, HubModel, Role, cached_models
from luce.models.sources.locations import local_path, location_of
from luce.models.sources.resolve import header_for, known_header, look_up, require_supported
from luce.pipeline import plan_memory, require_quant_types, resolved_manifest

_DRAFT = Role("draft")
IS_DRAFTER = "it is a drafter"
# A worker process is worth starting only for this many models.
_MODELS_PER_WORKER = 3


@dataclass(frozen=True)
class Entry:
    """Sizes are in bytes. A field that could not be determined is None, and `problem` says why."""

    name: str
    quant: str | None = None
    draft: str | None = None
    path: Path | None = None
    weights: int | None = None
    # The device memory that the model needs at `context`, including its drafter.
    memory: int | None = None
    context: int | None = None
    # The largest context that fits, capped at the one that the model was trained for.
    largest_context: int | None = None
    fits: bool | None = None
    problem: str | None = None
    # Whether the sizes come from the config's shapes, because the file's own header has not been read.
    estimated: bool = False


def entry_for(name: str, load: Callable[[], Config], *, online: bool = False) -> Entry:
    """Describes a model without downloading or compiling it. An invalid config becomes the entry's `problem`.

    If it is `online`, it reads the header of a model that has not been downloaded from the hub.
    """
    entry = Entry(name)
    try:
        config = load()
        model = config.model
        path = local_path(model) if model.source or model.hub.repo else None
        quant = None if model.source else model.quant  # a given file has its own quantization
        entry = Entry(name, quant, config.draft.name, path if path and path.exists() else None)
    except LuceError as error:
        return replace(entry, problem=str(error))
    try:
        header = (look_up(model) if online else None) or known_header(model) or (header_for(model) if online else None)
        if header is None:
            return replace(entry, problem=f"`luce models list {name}` reads its shapes from the hub")
        is_real = any(key.startswith(("general.", "tokenizer.")) for key in header.metadata)
        entry = replace(entry, weights=header.nbytes, estimated=not (is_real or entry.path))
        if is_real:
            require_supported(header)
        network = network_of(header)
        require_quant_types(network)
    except HubError as error:
        return replace(entry, problem=str(error))
    except LuceError as error:
        return replace(entry, fits=False, problem=str(error))
    try:
        config, manifest = resolved_manifest(network, config)
    except LuceError as error:
        return replace(entry, problem=str(error))
    plan = plan_memory(manifest, config)
    memory = sum(each.total for each in plan.part_plans)
    entry = replace(entry, draft=config.draft.name, memory=memory, context=plan.context, problem=plan.problem)
    if plan.largest_context is None:
        return replace(entry, problem="the memory is unknown; set hardware.memory_gib")
    return replace(entry, fits=not plan.problem, largest_context=min(plan.largest_context, manifest.trained_context))


@contextmanager
def entries_for(names: Sequence[str], load: Callable[[str], Config], *, online: bool) -> Iterator[Iterator[Entry]]:
    """Yields the entries in order. Planning a large model takes a second, so a long list is planned on every core.

    The workers are forked, so that they have the families that a user's script has registered.
    Enter this before detecting a GPU, since a process that is forked after cuInit cannot detect one itself.
    """
    workers = 1 if online else min(usable_cores(), len(names) // _MODELS_PER_WORKER)
    with forked_map(partial(_named_entry, load, online), names, workers) as entries:
        yield entries


def _named_entry(load: Callable[[str], Config], online: bool, name: str) -> Entry:
    return entry_for(name, partial(load, name), online=online)


def other_entries(listed: Collection[Entry], load: Callable[[str], Config]) -> list[Entry]:
    """Describes what else is on disk: other quants, drafters, other programs' downloads, and the last file used."""
    paths, entries = {entry.path for entry in listed}, []
    drafter_repos = _drafter_repos()
    for model in cached_models():
        name, path = _hub_name(model), model.cached()
        if path is None or path in paths:
            continue
        if model.repo in drafter_repos or DRAFTERS.search(model.file or ""):
            size = sum(file.stat().st_size for file in (path.glob("*.safetensors") if path.is_dir() else [path]))
            entries.append(Entry(name, path=path, weights=size, problem=IS_DRAFTER))
        elif replace(model, role=MODEL).cached():
            entries.append(entry_for(name, partial(load, name)))
    entries += [entry_for(name, partial(load, name)) for name in ollama_names()]
    last = last_model()
    if last and Path(last).is_absolute() and Path(last).exists() and Path(last) not in paths:
        entries.append(entry_for(last, partial(load, last)))
    return entries


def _drafter_repos() -> set[str]:
    repos: set[str] = set()
    for name in files.names("draft"):
        with suppress(LuceError):  # a broken config is reported when it is named
            repos.update(groups.declared_repos("draft", name))
    return repos


def _hub_name(model: HubModel) -> str:
    """Returns the shortest text by which `model=` finds this download."""
    if model.revision:
        return f"hf.co/{model.repo}/tree/{model.revision}/{model.file or ''}".rstrip("/")
    if not model.file:
        return model.repo
    match = QUANT_IN_NAME.search(model.file)
    if match and HubModel(model.repo, quant=match["quant"]).cached() == model.cached():
        return f"{model.repo}:{match['quant']}"
    return f"{model.repo}/{model.file}"


def downloads_of(config: Config) -> list[HubModel]:
    """Returns the model's location on the hub, and its drafter's if the drafter is downloaded too.

    A recognised file only borrows its config's drafter, so that drafter is not among its downloads.
    """
    model, draft = location_of(config.model, MODEL), config.draft
    if isinstance(model, Path) and is_ollama_name(config.model.source or ""):
        raise LuceError(f"{config.model.source!r} is Ollama's copy; remove it with `ollama rm`")
    if isinstance(model, Path):
        raise LuceError(f"{str(model)!r} is your own copy, and luce removes only downloads; delete it by hand")
    is_fetched = draft.kind is DraftKind.dflash and (draft.source or (draft.hub.repo and not draft.packaged))
    drafter = location_of(draft, _DRAFT) if is_fetched and not draft.optional else None
    return [model, drafter] if isinstance(drafter, HubModel) else [model]
