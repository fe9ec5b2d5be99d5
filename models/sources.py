"""From a model's config to its header or its file, downloading, importing or synthesising as needed."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from luce.conf.model_schema import ModelConfig
from luce.errors import LuceError
from luce.models.checkpoint import import_checkpoint, require_importable
from luce.models.families import network_of
from luce.models.gguf_file import ModelFile
from luce.models.header import Header
from luce.models.hub import HubModel
from luce.models.layouts import with_layout
from luce.models.shapes import float_header
from luce.models.synthetic import is_synthetic, write_synthetic
from luce.progress import bar, notice, notice_once
from luce.storage import home

# Part of the name of every file made here. Raise it when the same inputs would give other contents.
FORMAT_VERSION = 1
IMPORT_LAYOUT = "Q8_0"
# owner/repo, owner/repo:LAYOUT or owner/repo/file.gguf
HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+(?<!\.gguf))(:(?P<layout>[\w-]+)|/(?P<file>.+\.gguf))?", re.ASCII)


def header_for(model: ModelConfig) -> Header:
    """The header of the model's file if that is at hand, else the one that its config describes."""
    if model.source or not model.shapes.family:
        return _real(model).header
    cached = None if model.synthetic or not model.hub.repo else _hub_model(model).cached()
    return ModelFile(cached).header if cached and cached.is_file() else configured_header(model)


def configured_header(model: ModelConfig) -> Header:
    layout = _layout(model)
    return with_layout(float_header(model.shapes), layout, model.quant_overrides.get(layout))


def fetch(model: ModelConfig) -> ModelFile:
    file = _synthetic(model) if model.synthetic else _real(model)
    if is_synthetic(file.header):
        notice_once(f"The weights of {model.name or file.path.name} are random: speeds hold, but text means nothing.")
    return file


def _layout(model: ModelConfig) -> str:
    return (model.quant or IMPORT_LAYOUT).upper()


def _real(model: ModelConfig) -> ModelFile:
    place, layout = _place(model), _layout(model)
    if isinstance(place, HubModel):
        layout = (place.layout or layout).upper()
        place = place.cached() or _download(place)
    return _imported(place, layout) if os.path.isdir(place) else ModelFile(place)  # noqa: PTH112 (never raises)


def _place(model: ModelConfig) -> Path | HubModel:
    if not model.source:
        return _hub_model(model)
    if not os.path.lexists(model.source):
        if match := HUB_ID.fullmatch(model.source):
            file = match["file"] or (None if match["layout"] else model.hub.file)
            return HubModel(match["repo"], _filled(file, model), match["layout"] or model.quant, model.hub.revision)
        if model.source.startswith("~/"):  # a shell leaves it alone after "model="
            return Path.home() / model.source[2:]
    return Path(model.source)


def _hub_model(model: ModelConfig) -> HubModel:
    if not model.hub.repo:
        raise LuceError(f"the config of {model.name!r} names no weights; set model.source or model.synthetic=true")
    return HubModel(model.hub.repo, _filled(model.hub.file, model), model.quant, model.hub.revision)


def _filled(file: str | None, model: ModelConfig) -> str | None:
    return file and file.replace("{quant}", _layout(model))


def _download(model: HubModel) -> Path:
    notice(f"Fetching {model.repo} from the Hugging Face hub.")
    return model.download()


def _imported(folder: Path, layout: str) -> ModelFile:
    if not (folder / "config.json").exists():
        raise LuceError(f"{str(folder)!r} has no config.json; give a checkpoint's folder, or the .gguf file itself")
    require_importable(layout)
    files = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".safetensors"))
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.exists()]
    return _stored(f"imported-{layout}", stamps, lambda path: import_checkpoint(folder, layout, path))


def _synthetic(model: ModelConfig) -> ModelFile:
    header = header_for(model)
    network_of(header)  # refuse a model that cannot run before writing gigabytes of it

    def write(path: Path) -> None:
        with bar("Writing random weights", header.nbytes, unit="B") as advance:
            write_synthetic(header, path, advance=advance)

    return _stored("synthetic", (header.metadata, header.tensors), write)


def _stored(kind: str, inputs: object, write: Callable[[Path], None]) -> ModelFile:
    """The file made from `inputs`. Of several processes that want it, one writes it and the others wait."""
    digest = hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]
    path = home() / "models" / f"{kind}-v{FORMAT_VERSION}-{digest}" / "model.gguf"
    try:
        if not path.exists():
            path.parent.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.parent.with_suffix(".lock")):
                if not path.exists():
                    _write_afresh(path, write)
    except OSError as error:
        raise LuceError(f"cannot write in {str(home())!r}: {error.strerror}; set LUCE_HOME to another") from error
    try:
        return ModelFile(path)
    except LuceError as error:
        raise LuceError(f"the stored model {str(path)!r} is damaged; delete it, and luce makes it again") from error


def _write_afresh(path: Path, write: Callable[[Path], None]) -> None:
    shutil.rmtree(path.parent, ignore_errors=True)  # what a killed writer left
    try:
        write(path)
    except BaseException:
        shutil.rmtree(path.parent, ignore_errors=True)
        raise
