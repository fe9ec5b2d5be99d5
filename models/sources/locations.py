"""Finds the weights that a model's or a drafter's config names: at a path, on the hub or in Ollama's store."""

import os
from contextlib import suppress
from pathlib import Path

from luce.conf.hub_names import HubName, parse_hub_name
from luce.conf.ollama_names import ollama_file
from luce.conf.schema.draft import DraftConfig
from luce.conf.schema.model import ModelConfig
from luce.errors import LuceError
from luce.models.sources.hub import MODEL, HubModel, Role
from luce.progress import notice, notice_once

IMPORT_QUANT = "Q8_0"


def quant_of(config: ModelConfig | DraftConfig) -> str:
    return (config.quant or IMPORT_QUANT).upper()


def location_of(config: ModelConfig | DraftConfig, role: Role = MODEL) -> Path | HubModel:
    def on_hub(name: HubName) -> HubModel:
        pattern = name.file or (None if name.quant else config.hub.file)
        file = pattern and pattern.replace("{quant}", quant_of(config))
        is_guess = file != pattern
        quant = name.quant or (quant_of(config) if is_guess else config.quant)
        return HubModel(name.repo, file, quant, name.revision or config.hub.revision, role, is_guess)

    if not config.source:
        if not config.hub.repo:
            remedy = f"set {role.group}.source or model.synthetic=true"
            raise LuceError(f"the config of {config.name!r} names no weights; {remedy}")
        return on_hub(HubName(config.hub.repo))
    if not os.path.lexists(config.source):
        if name := parse_hub_name(config.source):
            model = on_hub(name)
            # Settings that choose another file than the name's tag does rule Ollama's copy out.
            is_as_named = (model.quant, model.file, model.revision) == (name.quant, None, None)
            return (_ollama_copy(config.source, model) if is_as_named else None) or model
        if file := ollama_file(config.source):
            return file
        if config.source.startswith("~/"):  # a shell does not expand the tilde after "="
            return Path.home() / config.source[2:]
    return Path(config.source)


def _ollama_copy(source: str, model: HubModel) -> Path | None:
    """Ollama pulls from the hub under the same names, so its copy saves a download."""
    with suppress(LuceError):
        if (file := ollama_file(source)) and not model.cached():
            notice_once(f"Using Ollama's copy of {source}.")
            return file
    return None


def local_path(config: ModelConfig | DraftConfig, role: Role = MODEL) -> Path | None:
    """Returns the GGUF file or the checkpoint's folder, or None if it would have to be downloaded."""
    return path_of(location_of(config, role))


def path_of(location: Path | HubModel) -> Path | None:
    """Returns None for a model of the hub that has not been downloaded."""
    return location.cached() if isinstance(location, HubModel) else location


def pending_download(config: ModelConfig | DraftConfig, role: Role = MODEL) -> HubModel | None:
    """Returns the weights' location on the hub, or None if they need no download."""
    location = location_of(config, role)
    return location if isinstance(location, HubModel) and not location.cached() else None


def obtain(config: ModelConfig | DraftConfig, role: Role = MODEL) -> tuple[Path, str]:
    """Downloads what is missing. Returns the GGUF file or checkpoint folder, and the quant to import a folder as."""
    location, quant = location_of(config, role), quant_of(config)
    if isinstance(location, Path):
        return location, quant
    if not (path := location.cached()):
        notice(f"Fetching {location.repo} from the Hugging Face hub.")
        path = location.download()
    return path, (location.quant or quant).upper()
