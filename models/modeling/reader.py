"""Reads a GGUF header for a family. The file is untrusted, so every number is bounded and every shape is checked."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.models.tensor import Tensor

# The maximum of each count that families share. Counts become constants of generated code, and sizes of its buffers.
LIMITS = {
    "block_count": 512,
    "nextn_predict_layers": 16,
    "context_length": 2**30,
    "embedding_length": 2**16,
    "feed_forward_length": 2**18,
    "vocab_size": 2**20,
    "attention.head_count": 512,
    "attention.head_count_kv": 512,
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.key_length_swa": 512,
    "attention.value_length_swa": 512,
    "attention.sliding_window": 2**20,
    "attention.sliding_window_pattern": 512,
    "rope.dimension_count": 512,
    "rope.dimension_count_swa": 512,
    "rope.scaling.original_context_length": 2**30,
    "expert_count": 1024,
    "expert_used_count": 32,
    "expert_feed_forward_length": 2**16,
    "expert_shared_feed_forward_length": 2**16,
    "ssm.conv_kernel": 16,
    "ssm.state_size": 512,
    "ssm.group_count": 512,
    "ssm.time_step_rank": 512,
    "ssm.inner_size": 2**18,
}


def inconsistent(cause: str) -> LuceError:
    return LuceError(f"the model is inconsistent: {cause}; download or convert it again")


def unsupported(feature: str) -> LuceError:
    return LuceError(f"the model has {feature}, which luce does not apply, so its answers would be wrong; use another")


class ModelReader:
    """Keys are given without the architecture's prefix. `used_tensors` records what the family has asked for."""

    limits: Mapping[str, int] = LIMITS

    def __init__(self, header: Header, limits: Mapping[str, int] | None = None) -> None:
        """`limits` adds the maxima of a family's own counts."""
        self.header = header
        self.limits = {**self.limits, **(limits or {})}
        self.used_tensors: dict[str, Tensor] = {}
        self.blocks = self.count("block_count")
        # MTP blocks come last, and take no part in the model's own logits.
        self.layers = self.blocks - self.count("nextn_predict_layers", default=0, minimum=0)
        if self.layers < 1:
            raise self.fault("all of its blocks are MTP blocks")
        self.hidden_size = self.count("embedding_length")
        self.eps = self.real("attention.layer_norm_rms_epsilon", minimum=1e-30, maximum=1.0)
        embedding = header.tensors.get("token_embd.weight")
        self.vocab = self.count("vocab_size", default=embedding.shape[0] if embedding else 1)

    def fault(self, cause: str) -> LuceError:
        return inconsistent(cause)

    def setting(self, key: str, default: Any = None, layer: int | None = None) -> Any:
        """Returns an unchecked value. When a `layer` is given, the file may hold an array with one for each layer."""
        value = self.header.metadata.get(f"{self.header.architecture}.{key}", default)
        if value is None:
            raise self.fault(f"it lacks the key {self.header.architecture}.{key}")
        if layer is None or not isinstance(value, list):
            return value
        if len(value) not in (self.layers, self.blocks):
            raise self.fault(f"{key} has {len(value)} entries for {self.blocks} blocks")
        return value[min(layer, len(value) - 1)]  # An MTP block with no entry is like the last layer.

    def count(self, key: str, *, default: int | None = None, layer: int | None = None, minimum: int = 1) -> int:
        value, maximum = self.setting(key, default, layer), self.limits[key]
        if type(value) is not int or not minimum <= value <= maximum:
            raise self.fault(f"{key} is {reprlib.repr(value)}, not a whole number from {minimum} to {maximum}")
        return value

    def counts(self, key: str, *, maximum: int, minimum: int = 0, default: list[int] | None = None) -> tuple[int, ...]:
        """Reads a list of any length."""
        values = self.setting(key, default)
        if type(values) is not list or not all(type(each) is int and minimum <= each <= maximum for each in values):
            raise self.fault(
                f"{key} is {reprlib.repr(values)}, not a list of whole numbers from {minimum} to {maximum}"
            )
        return tuple(values)

    def real(
        self, key: str, *, minimum: float, maximum: float, default: float | None = None, layer: int | None = None
    ) -> float:
        """The value is rounded to float32 as it is in a file, so that a config and its file give the same build."""
        value = self.setting(key, default, layer)
        if type(value) not in (int, float) or not minimum <= value <= maximum:
            raise self.fault(f"{key} is {reprlib.repr(value)}, not a number from {minimum:g} to {maximum:g}")
        return float(np.float32(value))

    def require(self, key: str, *applied: object) -> None:
        """Refuses the model if the key is present with any other value than these."""
        if (value := self.setting(key, applied[0])) not in applied:
            raise unsupported(f"{key} = {reprlib.repr(value)}")

    def has(self, name: str, *, usually: bool = False) -> bool:
        """Says whether the file has the tensor. `usually` is the answer when there are only shapes, and no file."""
        return name in self.header.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        if not self.has(name):
            raise self.fault(f"it lacks the tensor {name}")
        if name not in self.used_tensors:
            self.used_tensors[name] = self._with_scale(self.header.tensors[name])
        tensor = self.used_tensors[name]
        # Some converters store a vector as a matrix of one row.
        accepted = (shape, (1, *shape)) if len(shape) == 1 else (shape,)
        if tensor.shape not in accepted:
            raise self.fault(f"tensor {name} has shape {tensor.shape} where the metadata implies {shape}")
        return tensor

    def integers(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensor(name, *shape)
        if tensor.type is not GGMLQuantizationType.I32:
            raise self.fault(f"tensor {name} is {tensor.type.name}, where I32 belongs")
        return tensor

    def _with_scale(self, tensor: Tensor) -> Tensor:
        """Attaches `X.scale` to the matrix `X.weight`, unless the family has already read it for a use of its own."""
        stem = tensor.name.removesuffix(".weight")
        if len(tensor.shape) < 2 or stem == tensor.name:
            return tensor
        self.ignore(f"{stem}.input_scale")  # It is for FP4 activations, and luce's are int8.
        if not self.has(f"{stem}.scale") or f"{stem}.scale" in self.used_tensors:
            return tensor
        return replace(tensor, scale=self.tensor(f"{stem}.scale", tensor.matrices))

    def ignore(self, name: str) -> None:
        """Accepts a tensor that no logit depends on, if the file has it."""
        if self.has(name):
            self.used_tensors[name] = self.header.tensors[name]

    def weight(self, layer: int, role: str, *shape: int) -> Tensor:
        return self.tensor(f"blk.{layer}.{role}.weight", *shape)
