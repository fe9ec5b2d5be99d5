"""Finds the file of a model's projector: beside the model's own, in its hub repository, or in Ollama's store."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath

from luce.conf.ollama_names import ollama_file, ollama_projector
from luce.conf.schema.model import ModelConfig
from luce.errors import LuceError
from luce.models.checkpoint.projector import has_vision_tower
from luce.models.gguf.file import SHARD_NAME, ModelFile
from luce.models.gguf.header import Header
from luce.models.sources.hub import HubModel
from luce.models.sources.locations import location_of, path_of
from luce.models.vision import families_for, require_match
from luce.progress import notice
from luce.storage import home, replacing

# From the best to the worst. GEMMs run on fp16 weights without a conversion, and F32 only makes the file larger.
QUANTS = ("f16", "bf16", "q8_0", "f32")
_QUANT = re.compile(rf"(?<![a-z0-9])({'|'.join(QUANTS)})(?![a-z0-9])")


class NoProjector(LuceError):
    """The model has no projector, which is no fault of a text model."""


def find_projector(model: ModelConfig, decoder: Header, *, download: bool) -> Path:
    """Returns a GGUF file or a checkpoint's folder. The model's own weights must have been downloaded."""
    if not families_for(decoder):
        raise NoProjector("the model has no vision encoder that luce runs")
    location = location_of(model)
    path = path_of(location)
    if path and os.path.isdir(path):  # noqa: PTH112 (never raises)
        if not has_vision_tower(path):
            raise NoProjector("the checkpoint has no vision encoder")
        return path
    if isinstance(location, HubModel):
        own_file = model.vision.file if location.repo == model.hub.repo else None
        return on_hub(location, own_file, download=download)
    if model.source and not os.path.lexists(model.source) and ollama_file(model.source) == location:
        if file := ollama_projector(model.source):
            return file
        raise NoProjector("Ollama's copy of the model has no projector; set model.projector to its mmproj file")
    return _beside(location, decoder)


def on_hub(model: HubModel, file: str | None, *, download: bool) -> Path:
    """Takes a cached projector of the repository, or else downloads `file`, or else the best that is offered."""
    if cached := ranked(model.cached_files(), model.file or ""):
        return cached[0]
    missing = NoProjector(f"{model.repo!r} has no projector; set model.projector to the model's mmproj file")
    # The marker spares later starts the question.
    marker = home() / "headers" / f"no-projector-{hashlib.sha256(ascii(model).encode()).hexdigest()[:16]}"
    if not download or (marker.exists() and not file):
        raise missing
    if not file:
        if not (offered := ranked(map(Path, model.offered_files()), model.file or "")):
            with suppress(OSError), replacing(marker) as temporary:
                temporary.touch()
            raise missing
        file = offered[0].as_posix()
    notice(f"Fetching the projector {file}, for images. model.projector=none leaves it out.")
    return model.download_files([file])


def ranked(files: Iterable[Path], model_name: str) -> list[Path]:
    """Returns the projectors among the files: those named after the model first, and then by their quant."""

    def rank(file: Path) -> tuple[bool, int, int, str]:
        quant = _QUANT.search(file.name.lower())
        order = QUANTS.index(quant[1]) if quant else len(QUANTS)
        return not _may_belong(file, model_name), -len(_model_in_name(file)), order, file.name

    return sorted((file for file in files if "mmproj" in file.name.lower() and file.suffix == ".gguf"), key=rank)


def _beside(weights: Path, decoder: Header) -> Path:
    """A folder may hold several models of one width, so a projector that is named after another is not taken."""
    folders = [weights.parent]
    if SHARD_NAME.fullmatch(weights.name):  # Publishers put a quant's shards in a folder of their own.
        folders.append(weights.absolute().parent.parent)
    reason = "there is no mmproj file beside the model"
    for file in (file for folder in folders for file in ranked(folder.glob("*.gguf"), weights.name)):
        try:
            if not _may_belong(file, weights.name):
                raise LuceError("it is named after another model")
            require_match(ModelFile(file).header, decoder)
        except LuceError as error:
            reason = f"{file.name!r} was not taken ({str(error).partition(';')[0]})"
        else:
            return file
    raise NoProjector(f"{reason}; set model.projector to the model's mmproj file")


def _may_belong(file: PurePath, model_name: str) -> bool:
    return _model_in_name(file) in re.sub(r"[\W_]", "", model_name.lower())


def _model_in_name(file: PurePath) -> str:
    """It is empty for mmproj-F16.gguf and mmproj-model-f16.gguf, which many models' projectors are called."""
    return re.sub(r"mmproj|model|[\W_]", "", _QUANT.sub("", file.stem.lower()))
