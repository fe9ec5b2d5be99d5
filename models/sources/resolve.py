"""Resolves a model's config to its header or its file. It downloads, imports or writes random weights as needed."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from luce.conf.schema.model import ModelConfig
from luce.errors import LuceError
from luce.models.checkpoint import checkpoint_header, import_checkpoint, reading, require_importable
from luce.models.checkpoint.generation import generation_metadata
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.gguf.header import Header
from luce.models.gguf.quant_mix import UNIFORM, has_quant_mix, with_quant_mix
from luce.models.sources.hub import HubError, HubModel, NoSuchQuant
from luce.models.sources.locations import location_of, obtain, path_of, pending_download, quant_of
from luce.models.sources.published import published_header, stored_header
from luce.models.sources.shapes import float_header
from luce.models.sources.store import cached_gguf, checkpoint_fingerprint
from luce.models.sources.synthetic import is_synthetic, write_synthetic
from luce.models.sources.transfer import RemoteFile
from luce.models.text.tokenizer import Tokenizer
from luce.models.vision import family_named
from luce.progress import bar, notice_once


def header_for(model: ModelConfig) -> Header:
    """Returns the header of the model's file, or else the one that its shapes imply. It downloads no weights.

    It asks the hub only for a header that can be known in no other way.
    """
    if model.source or not model.shapes.family:
        pending = pending_download(model)
        return published_header(pending, _import_quant(model, pending)) if pending else _real(model).header
    if header := known_header(model):
        return header
    try:
        return configured_header(model)
    except LuceError as unknown_quant:
        if not model.hub.repo or _has_quant_mix(model):
            raise
        return _header_of_other_quant(model, unknown_quant)


def known_header(model: ModelConfig) -> Header | None:
    """Returns what `header_for` does if that takes neither the network nor an import, and otherwise None."""
    is_configured = bool(model.shapes.family) and not model.source
    if is_configured and (not model.hub.repo or (model.synthetic and _has_quant_mix(model))):
        return configured_header(model)
    location = location_of(model)
    path = path_of(location)
    if path and not os.path.isdir(path):  # noqa: PTH112 (never raises)
        return _file_header(path)
    if path and not is_configured:
        return _folder_header(path, _import_quant(model, location), repr(checkpoint_fingerprint(path)))
    stored = stored_header(location) if isinstance(location, HubModel) else None
    return stored or (configured_header(model) if is_configured and _has_quant_mix(model) else None)


def look_up(model: ModelConfig) -> Header | None:
    """Returns the published header of a model that has yet to be downloaded, or None if the hub cannot give it."""
    if model.shapes.family and not model.source and not _may_differ_from_config(model):
        return None
    pending = pending_download(model)
    with suppress(HubError):
        return published_header(pending, _import_quant(model, pending)) if pending else None
    return None


def checked_header(model: ModelConfig) -> Header:
    """Returns `header_for`'s result, but first refuses a download that luce could not run."""
    if (header := look_up(model)) and not model.synthetic:
        require_supported(header)
    return header_for(model)


def awaits_download(model: ModelConfig) -> bool:
    return not model.synthetic and pending_download(model) is not None


def pending_files(model: ModelConfig) -> list[RemoteFile]:
    """Asks the hub for the weights that the model has yet to download."""
    pending = None if model.synthetic else pending_download(model)
    return pending.remote_weights(pending.published_names()) if pending else []


def require_supported(header: Header) -> None:
    """Refuses a model whose architecture, settings or tokenizer luce lacks."""
    network_of(header)
    Tokenizer(header)


def configured_header(model: ModelConfig) -> Header:
    quant = quant_of(model)
    return with_quant_mix(float_header(model.shapes), quant, model.quant_overrides.get(quant))


def fetch(model: ModelConfig) -> ModelFile:
    file = _synthetic(model) if model.synthetic else _real(model)
    if is_synthetic(file.header):
        notice_once(f"The weights of {model.name or file.path.name} are random: speeds hold, but text means nothing.")
    return file


def _may_differ_from_config(model: ModelConfig) -> bool:
    """A publisher chooses a GGUF file's tensor types. Random weights and an import have those that the config gives."""
    is_imported = not model.hub.file and quant_of(model) in (kind.name for kind in UNIFORM)
    return bool(model.hub.repo) and not (is_imported or (model.synthetic and _has_quant_mix(model)))


def _has_quant_mix(model: ModelConfig) -> bool:
    return has_quant_mix(quant_of(model), model.quant_overrides.get(quant_of(model)))


def _header_of_other_quant(model: ModelConfig, unknown_quant: LuceError) -> Header:
    """Only the published file tells the tensor types of a quant such as UD-Q4_K_XL."""
    try:
        pending = pending_download(model)
        return published_header(pending, quant_of(model)) if pending else _real(model).header
    except NoSuchQuant:
        raise
    except HubError as error:
        raise LuceError(f"{unknown_quant} (any other quant is read from the hub, but {error})") from error


def _import_quant(model: ModelConfig, location: Path | HubModel) -> str:
    return location.quant.upper() if isinstance(location, HubModel) and location.quant else quant_of(model)


def _file_header(path: Path) -> Header:
    """One command asks for a header several times, and parsing a large vocabulary takes most of a second."""
    try:
        status = path.stat()
    except OSError:
        return ModelFile(path).header  # this names the cause
    return _cached_file_header(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=2)
def _cached_file_header(path: Path, _stamp: object) -> Header:
    return ModelFile(path).header


@lru_cache(maxsize=2)
def _folder_header(folder: Path, quant: str, _stamp: object) -> Header:
    return checkpoint_header(folder, quant)


def _real(model: ModelConfig) -> ModelFile:
    source, quant = obtain(model)
    if not os.path.isdir(source):  # noqa: PTH112 (never raises)
        return ModelFile(source)
    inputs = checkpoint_fingerprint(source)
    require_importable(quant)
    with reading(source):
        # An earlier import of the same files may lack these keys.
        inputs = (inputs, generation) if (generation := generation_metadata(source)) else inputs
    return cached_gguf(f"imported-{quant}", inputs, lambda path: import_checkpoint(source, quant, path))


def _synthetic(model: ModelConfig) -> ModelFile:
    header = header_for(model)
    network_of(header)  # refuse a model that cannot run before writing gigabytes of it
    image_tokens = family_named(model.vision.family).control_tokens if model.vision.family else ()

    def write(path: Path) -> None:
        with bar("Writing random weights", header.nbytes, unit="B") as advance:
            write_synthetic(header, path, advance=advance, extra_controls=image_tokens)

    return cached_gguf("synthetic", (header.metadata, header.tensors, *image_tokens), write)
