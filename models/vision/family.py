"""The record in which a projector family's file declares everything about the family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from luce.conf.schema.images import ImagesConfig
from luce.conf.schema.model import VisionConfig
from luce.models.gguf.header import Header
from luce.models.vision.network import VisionNetwork
from luce.models.vision.processor import ImageProcessor
from luce.models.vision.reader import VisionReader

Json = Mapping[str, Any]


@dataclass(frozen=True)
class VisionCheckpoint:
    """Where a transformers checkpoint keeps the family's settings and tensors."""

    # The values of config.json's outer `model_type`.
    model_types: tuple[str, ...]
    # Takes config.json and the image processor's settings.
    shapes: Callable[[Json, Json], VisionConfig]
    # The name of a block, with `{}` for its number.
    block: str
    # By GGUF's name, or its name within a block. A name without its last part, such as `.bias`, stands for all of them.
    tensor_names: Mapping[str, str]
    # Takes a tensor's name in GGUF and its stored values, and returns GGUF's values.
    convert_tensor: Callable[[str, NDArray[Any]], NDArray[Any]] = lambda name, values: values
    # The key of config.json that a checkpoint has only if it has a vision tower.
    tower_key: str = "vision_config"


@dataclass(frozen=True)
class VisionFamily:
    # The file's `clip.projector_type`.
    projector_type: str
    # The GGUF architectures of the models that it goes with.
    architectures: tuple[str, ...]
    network: Callable[[VisionReader], VisionNetwork]
    # Takes the projector, the settings and the model's header.
    processor: Callable[[VisionReader, ImagesConfig, Header], ImageProcessor]
    # A model of this family has these in its vocabulary. Random weights get them too.
    control_tokens: tuple[str, ...]
    checkpoint: VisionCheckpoint | None = None
    # The maximum of each count that only this family reads.
    limits: Mapping[str, int] = field(default_factory=dict)
    # A model of this family has these tensors, which its text-only version lacks.
    decoder_tensors: tuple[str, ...] = ()
    # The key by which a file names the activation of its FFNs to llama.cpp.
    activation_key: str = "clip.use_gelu"
