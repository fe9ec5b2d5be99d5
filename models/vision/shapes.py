"""Makes the header that a projector of given shapes would have, so that it builds without its file."""

from dataclasses import replace

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from luce.conf.export import dotted
from luce.conf.schema.model import VisionConfig
from luce.models.gguf.header import Header
from luce.models.ops.linear import Linear
from luce.models.ops.vision import CHANNELS
from luce.models.tensor import Tensor
from luce.models.vision import TYPE_KEYS, family_named
from luce.models.vision.reader import ARCHITECTURE, KEY_PREFIX, VisionReader
from luce.models.vision.transformer import PATCH_KERNELS

F32, F16 = GGMLQuantizationType.F32, GGMLQuantizationType.F16


class _ShapeTracer(VisionReader):
    """Makes up every tensor that a family asks for, so that the family's forward pass is also its tensor table."""

    def has(self, name: str, *, usually: bool = False) -> bool:
        return usually

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.used_tensors.setdefault(name, Tensor(name, shape, F32))


def header_of_shapes(shapes: VisionConfig, output_size: int, matrix_type: GGMLQuantizationType = F16) -> Header:
    """The keys and the types are those that llama.cpp's converter writes."""
    family = family_named(shapes.family)
    settings = {
        "projection_dim": output_size,
        "block_count": shapes.layers,
        "embedding_length": shapes.hidden_size,
        "feed_forward_length": shapes.ffn,
        "attention.head_count": shapes.heads,
        "attention.layer_norm_epsilon": float(shapes.eps),
        "patch_size": shapes.patch_size,
        "image_size": shapes.image_size,
        "image_mean": [0.5] * CHANNELS,
        "image_std": [0.5] * CHANNELS,
        **{key: value for key, value in dotted(shapes.metadata).items() if value not in (None, {})},
    }
    metadata = {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        family.activation_key: True,
        TYPE_KEYS[0]: family.projector_type,
        **{f"{KEY_PREFIX}.{key}": value for key, value in settings.items()},
    }
    tracer = _ShapeTracer(Header(ARCHITECTURE, metadata, {}), family.limits)
    matrices = {linear.weight for block in family.network(tracer).blocks for linear in block.find(Linear)}

    def typed(tensor: Tensor) -> Tensor:
        if tensor in matrices:
            return replace(tensor, type=F16 if tensor.inputs % GGML_QUANT_SIZES[matrix_type][0] else matrix_type)
        return replace(tensor, type=F16) if tensor.name in PATCH_KERNELS and matrix_type is F16 else tensor

    return Header(ARCHITECTURE, metadata, {name: typed(tensor) for name, tensor in tracer.used_tensors.items()})
