"""Reads a projector's GGUF header for a family. The file is untrusted, as a model's is."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.models.graph import Value
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader
from luce.models.ops.linear import Linear
from luce.models.ops.norms import LayerNorm
from luce.models.tensor import Tensor

ARCHITECTURE = "clip"
KEY_PREFIX = "clip.vision"
LIMITS = {
    "block_count": 128,
    "embedding_length": 2**13,
    "feed_forward_length": 2**16,
    "projection_dim": 2**16,
    "attention.head_count": 128,
    "patch_size": 64,
    "image_size": 2**12,
    "projector.scale_factor": 8,
}


class VisionReader(ModelReader):
    """Keys are given without `clip.vision.`."""

    def __init__(self, header: Header, limits: Mapping[str, int] | None = None) -> None:
        self.header = replace(header, architecture=KEY_PREFIX)
        self.limits = {**LIMITS, **(limits or {})}
        self.used_tensors = {}
        self.blocks = self.layers = self.count("block_count")
        self.hidden_size = self.count("embedding_length")
        self.eps = self.real("attention.layer_norm_epsilon", minimum=1e-30, maximum=1.0)
        self.patch_size = self.count("patch_size")
        self.output_size = self.count("projection_dim")
        self.head_dim, remainder = divmod(self.hidden_size, self.count("attention.head_count"))
        if remainder:
            raise self.fault("its heads do not divide its width")

    def fault(self, cause: str) -> LuceError:
        return LuceError(f"the projector is inconsistent: {cause}; download or convert it again")

    def weight(self, layer: int, role: str, *shape: int) -> Tensor:
        return self.tensor(f"v.blk.{layer}.{role}.weight", *shape)

    def linear(self, name: str, x: Value, outputs: int, *, bias: bool = False) -> Value:
        weight = self.tensor(f"{name}.weight", outputs, x.width)
        return Linear(x, weight, self.tensor(f"{name}.bias", outputs) if bias else None)

    def layer_norm(self, name: str, x: Value) -> Value:
        return LayerNorm(x, self.eps, self.tensor(f"{name}.weight", x.width), self.tensor(f"{name}.bias", x.width))


@dataclass(frozen=True)
class VisionLayer(LayerReader):
    """Applies one block's weights, so the role `attn_q` is the tensor `v.blk.N.attn_q.weight`."""

    model: VisionReader

    def name(self, role: str) -> str:
        return f"v.blk.{self.index}.{role}"

    def has(self, role: str, *, usually: bool = False) -> bool:
        return self.model.has(self.name(f"{role}.weight"), usually=usually)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.model.tensor(self.name(name), *shape)

    def layer_norm(self, role: str, x: Value) -> Value:
        return self.model.layer_norm(self.name(role), x)
