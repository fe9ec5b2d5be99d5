"""The record in which a family's file declares everything about the family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luce.conf.schema.model import ShapesConfig
from luce.models.modeling.reader import ModelReader
from luce.models.network import Network
from luce.models.tensor import Tensor

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class StoredPart:
    """The stored tensor from which a GGUF tensor is cut. Its name follows `layers.N.`."""

    name: str
    shape: tuple[int, ...]
    # Takes the stored values, or those of one expert with their first axis kept, and returns GGUF's.
    # For MXFP4 it gets the codes and then the scales, and must leave their axis of inputs alone.
    extract: Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Checkpoint:
    """How the family's transformers checkpoints differ from its GGUF files, beyond what all families share."""

    # config.json's `model_type`, without any `_text`.
    model_type: str
    # Takes a tensor's role and its values in the checkpoint, and returns its values in the GGUF file.
    convert_tensor: Callable[[str, Floats, ShapesConfig], Floats] = lambda role, values, shapes: values
    # Takes config.json and the shapes that were read from its usual keys, and adds or checks the family's own.
    # The RoPE settings of a global layer are among the config's keys, here and in `computed_tensors`.
    read_config: Callable[[Mapping[str, Any], ShapesConfig], None] = lambda config, shapes: None
    # What transformers assumes where config.json is silent.
    config_defaults: Mapping[str, Any] = field(default_factory=dict)
    # By role, the names to try before those of `models/checkpoint/names.py`. They follow `layers.N.`.
    # The name of a routed expert's matrix has `{}` for the expert's number.
    tensor_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The values of `hidden_act` that mean the activation which the family applies.
    activations: tuple[str, ...] = ("silu", "swish")
    # Further values of `model_type` that import as this family.
    other_model_types: tuple[str, ...] = ()
    # Returns config.json with the usual keys that transformers derives from the family's own.
    complete_config: Callable[[dict[str, Any]], dict[str, Any]] = lambda config: config
    # Takes config.json, and returns by GGUF's name the vectors that a checkpoint holds only as settings.
    computed_tensors: Callable[[Mapping[str, Any]], Mapping[str, Floats]] = lambda config: {}
    # Regular expressions for the tensors that a checkpoint may hold although no logit depends on them.
    ignored_tensors: tuple[str, ...] = ()
    # The values of `rope_type` that the hooks above deal with, beside those that all families share.
    rope_types: tuple[str, ...] = ()
    # Takes a role and its GGUF tensor, and finds the tensor if it is a slice or a transpose of a stored one.
    find_part: Callable[[str, Tensor, ShapesConfig], StoredPart | None] = lambda role, tensor, shapes: None
    # The values of `quantization_config.quant_method` that import. With `mxfp4`, the experts keep that type.
    quant_methods: tuple[str, ...] = ()


@dataclass(frozen=True)
class Family:
    # The GGUF file's `general.architecture`.
    architecture: str
    network: Callable[[ModelReader], Network]
    checkpoint: Checkpoint | None = None
    # The keys of `NEUTRAL_SETTINGS` (models/families/__init__.py) that `network` applies.
    applied_settings: tuple[str, ...] = ()
    # The maximum of each count that only this family reads.
    limits: Mapping[str, int] = field(default_factory=dict)
    # Takes a config's shapes under GGUF's keys, and returns the keys that its file derives from them.
    # A list that it returns is stored as it is, and is not repeated to cover the layers.
    file_settings: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda settings: {}

    def __call__(self, model: ModelReader) -> Network:
        return self.network(model)
