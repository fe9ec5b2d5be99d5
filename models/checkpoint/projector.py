"""Imports a checkpoint's vision tower as a projector's GGUF file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quantize
from numpy.typing import NDArray

from luce.errors import LuceError
from luce.models.checkpoint import reading
from luce.models.checkpoint.config import Json, read_json
from luce.models.checkpoint.tensors import FLOAT_TYPES, stored_tensors
from luce.models.gguf.header import Header
from luce.models.gguf.writing import write_gguf
from luce.models.modeling.reader import unsupported
from luce.models.tensor import Tensor
from luce.models.vision import family_of, registry
from luce.models.vision.family import VisionCheckpoint
from luce.models.vision.shapes import header_of_shapes
from luce.progress import bar

ACTIVATION = "gelu_pytorch_tanh"


def has_vision_tower(folder: Path) -> bool:
    with reading(folder):
        config = read_json(folder / "config.json")
        return any(config.get(each.checkpoint.tower_key) for each in registry().values() if each.checkpoint)


def checkpoint_projector_header(folder: Path, quant: str) -> Header:
    """The matrices are F16 beside a quantized model: an encoder's GEMMs are compute-bound, and gain little by less."""
    with reading(folder):
        config, image_processor = read_json(folder / "config.json"), _image_processor(folder)
        checkpoint = _checkpoint_of(config.get("model_type"))
        for key in ("hidden_act", "hidden_activation"):
            if (activation := config.get("vision_config", {}).get(key, ACTIVATION)) != ACTIVATION:
                raise unsupported(f"the activation {activation!r} in its vision encoder")
        shapes = checkpoint.shapes(config, image_processor)
        for key in image_processor.keys() & {"image_mean", "image_std"}:
            shapes.metadata[key] = np.broadcast_to(image_processor[key], 3).astype(float).tolist()
        matrix_type = GGMLQuantizationType[quant if quant in FLOAT_TYPES else "F16"]
        return header_of_shapes(shapes, config.get("text_config", config)["hidden_size"], matrix_type)


def import_projector(folder: Path, quant: str, path: Path) -> None:
    header = checkpoint_projector_header(folder, quant)
    checkpoint = family_of(header).checkpoint
    assert checkpoint

    def pieces(tensor: Tensor) -> Iterator[NDArray[Any]]:
        name = _stored_name(tensor.name, checkpoint)
        if (kind := stored[name].get_dtype()) not in FLOAT_TYPES:
            raise unsupported(f"{name} stored as {kind}")
        values = checkpoint.convert_tensor(tensor.name, np.atleast_1d(stored[name][...]))
        if values.shape != tensor.shape:
            raise ValueError(f"{name} gives the shape {values.shape} where config.json implies {tensor.shape}")
        yield quantize(values.astype(np.float32, order="C"), tensor.type)

    with reading(folder), bar("Importing the projector", header.nbytes, unit="B") as advance:
        stored = stored_tensors(folder)
        write_gguf(header, path, pieces, advance)


def _checkpoint_of(model_type: object) -> VisionCheckpoint:
    checkpoints = filter(None, (family.checkpoint for family in registry().values()))
    known = {name: checkpoint for checkpoint in checkpoints for name in checkpoint.model_types}
    if str(model_type) not in known:
        raise LuceError(f"luce has no vision encoder for {model_type!r}, only for {', '.join(known)}")
    return known[str(model_type)]


def _image_processor(folder: Path) -> Json:
    """Newer checkpoints nest the image processor's settings in those of the whole processor."""
    own, whole = folder / "preprocessor_config.json", folder / "processor_config.json"
    nested = read_json(whole).get("image_processor", {}) if whole.is_file() else {}
    return {**(read_json(own) if own.is_file() else {}), **nested}


def _stored_name(name: str, checkpoint: VisionCheckpoint) -> str:
    prefix = ""
    if in_block := re.fullmatch(r"v\.blk\.(\d+)\.(.*)", name):
        prefix, name = f"{checkpoint.block.format(in_block[1])}.", in_block[2]
    stem, _, part = name.rpartition(".")
    return prefix + (checkpoint.tensor_names.get(name) or f"{checkpoint.tensor_names[stem]}.{part}")
