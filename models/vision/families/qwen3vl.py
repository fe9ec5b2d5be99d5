"""The encoder of Qwen3.5, 3.6 and 3.8: SigLIP at native resolution, with axial RoPE and an MLP over 2 x 2 patches."""

from dataclasses import dataclass
from functools import partial
from math import ceil, floor, isqrt, sqrt
from typing import Any

from numpy.typing import NDArray

from luce.conf.schema.images import ImagesConfig
from luce.conf.schema.model import VisionConfig
from luce.models.gguf.header import Header
from luce.models.graph import Value
from luce.models.modeling.reader import unsupported
from luce.models.ops.columns import split
from luce.models.ops.elementwise import gelu
from luce.models.ops.vision import AxialLayout, AxialRope, EncoderAttention, MergePatches, Merging, PatchGrid
from luce.models.vision.family import Json, VisionCheckpoint, VisionFamily
from luce.models.vision.network import VisionNetwork
from luce.models.vision.processor import NativeResolution
from luce.models.vision.reader import VisionLayer, VisionReader
from luce.models.vision.transformer import (
    PATCH_KERNELS,
    add_learned_positions,
    gelu_mlp_sublayer,
    patch_embedding,
    require_symmetric_pixels,
    vision_transformer,
)

PROJECTOR_TYPE = "qwen3vl_merger"
ROPE_BASE = 10000.0
MIN_TOKENS, MAX_TOKENS = 64, 1024


def network(model: VisionReader) -> VisionNetwork:
    if any(model.setting("is_deepstack_layers", False, layer=layer) for layer in range(model.layers)):
        raise unsupported("DeepStack features for its decoder's layers (Qwen3-VL)")
    require_symmetric_pixels(model)
    embedded = add_learned_positions(model, patch_embedding(model, frames=2, bias=True))
    final_norm = partial(model.layer_norm, "v.post_ln")
    return vision_transformer(model, embedded, [attention, gelu_mlp_sublayer], merger, final_norm=final_norm)


def attention(layer: VisionLayer, x: Value) -> Value:
    head_dim = layer.model.head_dim
    q, k, v = split(layer.linear("attn_qkv", layer.layer_norm("ln1", x), 3 * x.width, bias=True), [x.width] * 3)
    q, k = (AxialRope(each, PatchGrid(), head_dim, ROPE_BASE, AxialLayout.SPLIT_PAIRS) for each in (q, k))
    return x + layer.linear("attn_out", EncoderAttention(q, k, v, head_dim), x.width, bias=True)


def merger(model: VisionReader, x: Value) -> Value:
    merged = MergePatches(x, PatchGrid(), merge_size(model), Merging.CONCATENATE)
    hidden = gelu(model.linear("mm.0", merged, merged.width, bias=True))
    return model.linear("mm.2", hidden, model.output_size, bias=True)


def merge_size(model: VisionReader) -> int:
    return model.count("spatial_merge_size", default=2)


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(NativeResolution):
    start_token, row_token, end_token = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
    placeholder = start_token + row_token + end_token

    min_tokens: int

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """An image keeps its size, rounded to whole tokens, unless that is beyond a limit."""
        unit, min_tokens = self.token_pixels, min(self.min_tokens, self.max_tokens)
        rows, columns = round(height / unit), round(width / unit)
        if rows * columns > self.max_tokens:
            shrink = sqrt(height * width / (self.max_tokens * unit**2))
            rows, columns = floor(height / shrink / unit), floor(width / shrink / unit)
        elif rows * columns < min_tokens:
            enlarge = sqrt(min_tokens * unit**2 / (height * width))
            rows, columns = ceil(height * enlarge / unit), ceil(width * enlarge / unit)
        return self.within_limit(rows, columns)


def processor(model: VisionReader, settings: ImagesConfig, decoder: Header) -> QwenProcessor:
    min_tokens = settings.min_tokens or MIN_TOKENS
    return QwenProcessor(
        patch_size=model.patch_size,
        merge_size=merge_size(model),
        min_tokens=min_tokens,
        max_tokens=settings.max_tokens or max(MAX_TOKENS, min_tokens),
    )


def shapes(config: Json, image_processor: Json) -> VisionConfig:
    tower = config["vision_config"]
    return VisionConfig(
        family=PROJECTOR_TYPE,
        layers=tower["depth"],
        hidden_size=tower["hidden_size"],
        ffn=tower["intermediate_size"],
        heads=tower["num_heads"],
        patch_size=tower["patch_size"],
        image_size=isqrt(tower["num_position_embeddings"]) * tower["patch_size"],
        metadata={
            "spatial_merge_size": tower["spatial_merge_size"],
            "is_deepstack_layers": [bool(tower.get("deepstack_visual_indexes"))] * tower["depth"],
        },
    )


def split_frames(name: str, values: NDArray[Any]) -> NDArray[Any]:
    """A checkpoint's patch embedding is one three-dimensional convolution."""
    return values[:, :, PATCH_KERNELS.index(name)] if name in PATCH_KERNELS else values


FAMILY = VisionFamily(
    PROJECTOR_TYPE,
    ("qwen35", "qwen35moe"),
    network,
    processor,
    (QwenProcessor.start_token, QwenProcessor.row_token, QwenProcessor.end_token),
    VisionCheckpoint(
        ("qwen3_5", "qwen3_5_moe"),
        shapes,
        block="visual.blocks.{}",
        tensor_names={
            "v.patch_embd": "visual.patch_embed.proj",
            "v.patch_embd.weight.1": "visual.patch_embed.proj.weight",
            "v.position_embd": "visual.pos_embed",
            "ln1": "norm1",
            "attn_qkv": "attn.qkv",
            "attn_out": "attn.proj",
            "ln2": "norm2",
            "ffn_up": "mlp.linear_fc1",
            "ffn_down": "mlp.linear_fc2",
            "v.post_ln": "visual.merger.norm",
            "mm.0": "visual.merger.linear_fc1",
            "mm.2": "visual.merger.linear_fc2",
        },
        convert_tensor=split_frames,
    ),
    limits={"spatial_merge_size": 8},
)
