"""Resolves `model.projector` to a header or a file. It downloads, imports or writes random weights as needed."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from luce.conf.schema.model import ModelConfig
from luce.errors import LuceError
from luce.models.checkpoint.projector import checkpoint_projector_header, import_projector
from luce.models.gguf.file import ModelFile
from luce.models.gguf.header import Header
from luce.models.gguf.writing import write_gguf
from luce.models.ops.elementwise import Clamp
from luce.models.ops.norms import RmsNorm
from luce.models.ops.vision import AxialRope, EncoderAttention
from luce.models.sources.locations import location_of, quant_of
from luce.models.sources.projector_files import NoProjector, find_projector, on_hub
from luce.models.sources.resolve import known_header
from luce.models.sources.store import cached_gguf, checkpoint_fingerprint
from luce.models.sources.synthetic import DESCRIPTION, random_pieces
from luce.models.tensor import Tensor
from luce.models.vision import require_match, vision_network
from luce.models.vision.shapes import header_of_shapes
from luce.progress import bar

NONE, SYNTHETIC = "none", "synthetic"
# Random weights are clamped at about this many standard deviations.
CLAMP_LIMIT = 2.0


def fetch_projector(model: ModelConfig, decoder: Header) -> ModelFile:
    """Raises NoProjector if the model has none, and LuceError if it has one that cannot be fetched or used."""
    if model.projector == SYNTHETIC:
        file = synthetic_projector(model)
    elif os.path.isdir(source := _source(model, decoder, download=True)):  # noqa: PTH112 (never raises)
        quant, inputs = quant_of(model), checkpoint_fingerprint(source)
        file = cached_gguf("imported-projector", (inputs, quant), lambda path: import_projector(source, quant, path))
    else:
        file = ModelFile(source)
    require_match(file.header, decoder)
    return file


def synthetic_projector(model: ModelConfig) -> ModelFile:
    """Returns a cached file of random weights, with the shapes under `model.vision`."""
    header = _configured_header(model)
    write = partial(write_synthetic_projector, header)
    return cached_gguf("synthetic-projector", (header.metadata, header.tensors), write)


def projector_header(model: ModelConfig) -> Header | None:
    """Returns the header of the projector's file, or else the one that its shapes imply. It never uses the network."""
    if model.projector != SYNTHETIC:
        with suppress(NoProjector):
            source = _source(model, None if model.projector else known_header(model), download=False)
            is_checkpoint = os.path.isdir(source)  # noqa: PTH112 (never raises)
            return checkpoint_projector_header(source, quant_of(model)) if is_checkpoint else ModelFile(source).header
        if model.projector or model.synthetic or model.source or not model.vision.family:
            return None
    return _configured_header(model)


def has_known_projector(model: ModelConfig) -> bool:
    with suppress(LuceError):
        return projector_header(model) is not None
    return False


def dequantized_header(header: Header) -> Header:
    """Returns the header that the projector would have with F16 in place of each quantized type."""
    quantized = (tensor for tensor in header.tensors.values() if GGML_QUANT_SIZES[tensor.type][0] > 1)
    converted = {tensor.name: replace(tensor, type=GGMLQuantizationType.F16) for tensor in quantized}
    return replace(header, tensors={**header.tensors, **converted})


def dequantized_projector(file: ModelFile) -> ModelFile:
    """Returns the file itself if nothing in it is quantized, and otherwise a cached copy with `dequantized_header`."""
    header, stat = dequantized_header(file.header), file.path.stat()
    if header.tensors == file.header.tensors:
        return file

    def pieces(tensor: Tensor) -> Iterator[NDArray[Any]]:
        stored, data = file.header.tensors[tensor.name], file.data(tensor.name)
        yield data if stored == tensor else dequantize(data, stored.type).astype(np.float16)

    def write(path: Path) -> None:
        with bar("Converting the projector to F16", header.nbytes, unit="B") as advance:
            write_gguf(header, path, pieces, advance)

    return cached_gguf("dequantized-projector", (file.path.resolve(), stat.st_size, stat.st_mtime_ns), write)


def write_synthetic_projector(header: Header, path: Path, seed: int = 0) -> None:
    """The same header and seed give the same file."""
    pieces = random_pieces(np.random.default_rng(seed), _vector_factors(header))
    with bar("Writing a random projector", header.nbytes, unit="B") as advance:
        write_gguf(
            replace(header, metadata={**header.metadata, "general.description": DESCRIPTION}), path, pieces, advance
        )


def _source(model: ModelConfig, decoder: Header | None, *, download: bool) -> Path:
    if model.projector == NONE:
        raise NoProjector("model.projector=none turns images off")
    if model.projector:
        return _named(model.projector, download=download)
    if model.synthetic:
        raise NoProjector("random weights have no projector; set model.projector=synthetic")
    if decoder is None:
        raise NoProjector("the model has not been downloaded")
    return find_projector(model, decoder, download=download)


def _named(name: str, *, download: bool) -> Path:
    location = location_of(ModelConfig(source=name))
    if isinstance(location, Path):
        if not os.path.lexists(location):
            raise LuceError(f"model.projector={name} does not exist; give an mmproj file, a hub file or none")
        return location
    if not location.file:
        return on_hub(location, None, download=download)
    if not (path := location.cached() or (download and location.download())):
        raise NoProjector("the projector has not been downloaded")
    return path


def _configured_header(model: ModelConfig) -> Header:
    if not model.vision.family:
        raise LuceError("the model's config has no shapes for a random projector; set them under model.vision")
    return header_of_shapes(model.vision, model.shapes.hidden_size)


def _vector_factors(header: Header) -> dict[str, float]:
    """Keeps the clamps and the attention scores of random weights in a trained model's range."""
    factors: dict[str, float] = {}
    for op in (op for block in vision_network(header).blocks for op in block.ops):
        match op:
            case Clamp():
                factors |= {op.low.name: -CLAMP_LIMIT, op.high.name: CLAMP_LIMIT}
            case EncoderAttention(k=AxialRope(x=RmsNorm(weight=weight))) if weight:
                factors[weight.name] = op.head_dim**-0.5 / op.softmax_scale
    return factors
