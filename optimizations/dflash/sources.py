"""Resolves a config to its drafter. It downloads, imports or writes random weights as needed.

Even a cached build imports this module, so the slow modules for downloading and importing are imported lazily.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from luce.conf.schema import Config
from luce.conf.schema.draft import DraftConfig
from luce.errors import LuceError
from luce.models.gguf.file import ModelFile
from luce.models.gguf.header import Header
from luce.models.network import Network
from luce.optimizations.dflash.drafter import Drafter
from luce.optimizations.dflash.lucebox import translated
from luce.optimizations.dflash.shapes import own_header, quantized
from luce.optimizations.dflash.weights import DrafterWeights, blaming, described
from luce.progress import bar, notice

if TYPE_CHECKING:
    from luce.models.sources.hub import HubModel, Role

PACKAGED = Path(__file__).with_name("drafters")
FALLBACK_QUANT = "Q8_0"
# The repositories and quants for which this process has fallen back, so that planning and loading see the same file.
_unobtainable: set[tuple[str | None, str]] = set()


def drafter_for(config: Config, target: Network) -> Drafter:
    """Reads the drafter's file if it is on this machine, or else uses its config's shapes.

    Of a GGUF file on the hub it reads only the header. A checkpoint there is downloaded.
    """
    with blaming(config):
        if _is_configured(config.draft) and (config.model.synthetic or not _is_cached(config.draft)):
            return described(_configured_header(config.draft), config, target)[0]
        if not _is_configured(config.draft) and (published := _published(config.draft)):
            header, name = published
            return described(translated(header)[0], config, target, name)[0]
    return fetch_drafter(config, target).drafter


def require_room_beside_model(config: Config) -> None:
    """The drafter is downloaded after the model, which is too late to find that the disk is full."""
    from luce.models.sources.hub import HubError
    from luce.models.sources.resolve import pending_files
    from luce.models.sources.transfer import require_room

    is_random = _is_configured(config.draft) and config.model.synthetic
    if not is_random and (pending := _pending_download(config.draft)):
        with suppress(HubError):  # The download itself reports that, or falls back to another file.
            require_room([*pending_files(config.model), *pending.remote_weights(pending.published_names())])


def fetch_drafter(config: Config, target: Network) -> DrafterWeights:
    """Uses the network only for what is not on this machine yet."""
    with blaming(config):
        if not _is_configured(config.draft):
            return DrafterWeights(_real(config.draft), config, target)
        header = _configured_header(config.draft)
        if config.model.synthetic or not _is_cached(config.draft):
            described(header, config, target)  # rejects another model's drafter before it is downloaded
        file = _synthetic(header) if config.model.synthetic else _configured_file(config.draft)
        return DrafterWeights(file, config, target)


def _is_configured(draft: DraftConfig) -> bool:
    return bool(draft.shapes.layers) and not (draft.source or draft.packaged)


def _configured_header(draft: DraftConfig) -> Header:
    return quantized(own_header(draft.shapes), draft.quant, draft.quant_overrides.get(draft.quant.upper()))


def _configured_file(draft: DraftConfig) -> ModelFile:
    """A machine that has only the Q8_0 file keeps working while it cannot download the smaller one."""
    from luce.models.sources.hub import HubError

    if (draft.hub.repo, draft.quant) not in _unobtainable:
        try:
            return _real(draft)
        except HubError as error:
            if not _is_cached(replace(draft, quant=FALLBACK_QUANT)):
                raise
            notice(f"Using the drafter's {FALLBACK_QUANT} file, which is on this machine, since {error}.")
            _unobtainable.add((draft.hub.repo, draft.quant))
    return _real(replace(draft, quant=FALLBACK_QUANT))


def _role() -> "Role":
    from luce.models.sources.hub import Role
    from luce.optimizations.dflash.checkpoint import MASK_EMBEDDING

    return Role("draft", optional=(MASK_EMBEDDING,))


def _is_cached(draft: DraftConfig) -> bool:
    from luce.models.sources.locations import local_path

    return (draft.hub.repo, draft.quant) in _unobtainable or bool(draft.hub.repo and local_path(draft, _role()))


def _pending_download(draft: DraftConfig) -> "HubModel | None":
    if os.path.isfile(draft.source) if draft.source else draft.packaged or not draft.hub.repo:  # noqa: PTH113
        return None

    from luce.models.sources.locations import pending_download

    return pending_download(draft, _role())


def _published(draft: DraftConfig) -> tuple[Header, str] | None:
    """Returns the header and the name of a GGUF file that has yet to be downloaded."""
    if not (pending := _pending_download(draft)) or not (name := pending.published_names()[0]).endswith(".gguf"):
        return None

    from luce.models.sources.published import published_header

    return published_header(pending, draft.quant), Path(name).name


def _real(draft: DraftConfig) -> ModelFile:
    if draft.source and os.path.isfile(draft.source):  # noqa: PTH113 (never raises)
        return ModelFile(draft.source)
    if draft.packaged and not draft.source:
        if not (PACKAGED / draft.packaged).is_file():
            raise LuceError(f"this installation lacks the file {draft.packaged}; install luce again")
        return ModelFile(PACKAGED / draft.packaged)

    from luce.models.sources.locations import obtain
    from luce.optimizations.dflash.checkpoint import imported

    path, quant = obtain(draft, _role())
    return imported(path, quant) if os.path.isdir(path) else ModelFile(path)  # noqa: PTH112 (never raises)


def _synthetic(header: Header) -> ModelFile:
    from luce.models.sources.store import cached_gguf
    from luce.optimizations.dflash.writing import write_random

    def write(path: Path) -> None:
        with bar("Writing a random drafter", header.nbytes, unit="B") as advance:
            write_random(path, header, advance=advance)

    return cached_gguf("synthetic-drafter", (header.metadata, header.tensors), write)
