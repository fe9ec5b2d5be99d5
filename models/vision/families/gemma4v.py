"""Gemma 4's encoder: the text model's blocks with axial RoPE, and then an average over each 3 x 3 patches.

E2B and E4B clamp the input and the output of every matrix in a block. The larger models standardize the pooled tokens.
"""

from dataclasses import dataclass
from math import floor, isqrt, sqrt
from typing import Any

from numpy.typing import NDArray

from luce.conf.schema.images import ImagesConfig
from luce.conf.schema.model import VisionConfig
from luce.models.gguf.header import Header
from luce.models.graph import Value
from luce.models.ops.elementwise import Clamp, Scale, Standardize, gelu_tanh
from luce.models.ops.norms import RmsNorm
from luce.models.ops.vision import (
    CHANNELS,
    AxialLayout,
    AxialPositions,
    AxialRope,
    EncoderAttention,
    MergePatches,
    Merging,
    PatchGrid,
)
from luce.models.vision.family import Json, VisionCheckpoint, VisionFamily
from luce.models.vision.network import VisionNetwork
from luce.models.vision.processor import NativeResolution
from luce.models.vision.reader import VisionLayer, VisionReader
from luce.models.vision.transformer import PATCH_KERNELS, patch_embedding, vision_transformer

PROJECTOR_TYPE = "gemma4v"
POSITION_TABLE = "v.position_embd.weight"
MAX_TOKENS = 280


def network(model: VisionReader) -> VisionNetwork:
    table = model.tensor(POSITION_TABLE, 2, position_count(model), model.hidden_size)
    embedded = AxialPositions(patch_embedding(model), PatchGrid(), table, position_count(model))
    return vision_transformer(model, embedded, [attention, feed_forward], projector)


def attention(layer: VisionLayer, x: Value) -> Value:
    model, normed = layer.model, layer.rms_norm("ln1", x)
    q, k, v = (clamped_linear(layer, role, normed, x.width) for role in ("attn_q", "attn_k", "attn_v"))
    q, k = layer.rms_norm("attn_q_norm", q, model.head_dim), layer.rms_norm("attn_k_norm", k, model.head_dim)
    base = model.real("rope.freq_base", minimum=1.0, maximum=1e9, default=100.0)
    q, k = (AxialRope(each, PatchGrid(), model.head_dim, base, AxialLayout.SPLIT_HEAD) for each in (q, k))
    attended = EncoderAttention(q, k, RmsNorm(v, model.head_dim, model.eps), model.head_dim, scale=1.0)
    return x + layer.rms_norm("attn_post_norm", clamped_linear(layer, "attn_out", attended, x.width))


def feed_forward(layer: VisionLayer, x: Value) -> Value:
    normed, size = layer.rms_norm("ln2", x), layer.count("feed_forward_length")
    gate, up = (clamped_linear(layer, role, normed, size) for role in ("ffn_gate", "ffn_up"))
    return x + layer.rms_norm("ffn_post_norm", clamped_linear(layer, "ffn_down", gelu_tanh(gate) * up, x.width))


def clamped_linear(layer: VisionLayer, role: str, x: Value, outputs: int) -> Value:
    def clamp(side: str, value: Value) -> Value:
        usually = bool(layer.model.setting("use_clipped_linears", False))
        if not layer.model.has(layer.name(f"{role}.{side}_min"), usually=usually):
            return value
        return Clamp(value, layer.tensor(f"{role}.{side}_min", 1), layer.tensor(f"{role}.{side}_max", 1))

    return clamp("output", layer.linear(role, clamp("input", x), outputs))


def projector(model: VisionReader, x: Value) -> Value:
    pooled: Value = Scale(MergePatches(x, PatchGrid(), pooling_size(model), Merging.AVERAGE), x.width**0.5)
    if model.has("v.std_bias", usually=bool(model.setting("standardize", False))):
        pooled = Standardize(pooled, model.tensor("v.std_bias", x.width), model.tensor("v.std_scale", x.width))
    return model.linear("mm.input_projection", RmsNorm(pooled, x.width, model.eps), model.output_size)


def pooling_size(model: VisionReader) -> int:
    return model.count("projector.scale_factor", default=3)


def position_count(model: VisionReader) -> int:
    """llama.cpp's files have no key for it."""
    table = model.header.tensors.get(POSITION_TABLE)
    return model.count("position_count", default=table.outputs if table else 10240)


@dataclass(frozen=True, kw_only=True)
class GemmaProcessor(NativeResolution):
    start_token, row_token, end_token = "<|image>", "<|image|>", "<image|>"
    placeholder = row_token

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Every image is scaled, up or down, to fill `max_tokens`."""
        unit = self.token_pixels
        scale = sqrt(self.max_tokens * unit**2 / (height * width))
        return self.within_limit(floor(scale * height / unit), floor(scale * width / unit))


def processor(model: VisionReader, settings: ImagesConfig, decoder: Header) -> GemmaProcessor:
    # No key records the decoder's mask. Only E2B and E4B are causal, and only they have per-layer embeddings.
    is_causal = bool(decoder.metadata.get(f"{decoder.architecture}.embedding_length_per_layer_input"))
    return GemmaProcessor(
        patch_size=model.patch_size,
        merge_size=pooling_size(model),
        # An image may be a single row of tokens, and each column of patches needs a position embedding.
        max_tokens=min(settings.max_tokens or MAX_TOKENS, max(position_count(model) // pooling_size(model), 1)),
        bidirectional=not is_causal,
    )


def shapes(config: Json, image_processor: Json) -> VisionConfig:
    tower = config["vision_config"]
    return VisionConfig(
        family=PROJECTOR_TYPE,
        layers=tower["num_hidden_layers"],
        hidden_size=tower["hidden_size"],
        ffn=tower["intermediate_size"],
        heads=tower["num_attention_heads"],
        patch_size=tower["patch_size"],
        eps=tower["rms_norm_eps"],
        metadata={
            "projector.scale_factor": tower["pooling_kernel_size"],
            "position_count": tower["position_embedding_size"],
            "rope.freq_base": float((tower.get("rope_parameters") or {}).get("rope_theta", 100)),
            "use_clipped_linears": bool(tower.get("use_clipped_linears")),
            "standardize": bool(tower.get("standardize")),
        },
    )


def channels_first(name: str, values: NDArray[Any]) -> NDArray[Any]:
    """A checkpoint's patch embedding is a matrix over (y, x, channel)."""
    if name not in PATCH_KERNELS:
        return values
    size = isqrt(values.shape[1] // CHANNELS)
    return values.reshape(-1, size, size, CHANNELS).transpose(0, 3, 1, 2)


MATRICES = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn_out": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
FAMILY = VisionFamily(
    PROJECTOR_TYPE,
    ("gemma4",),
    network,
    processor,
    (GemmaProcessor.start_token, GemmaProcessor.row_token, GemmaProcessor.end_token),
    VisionCheckpoint(
        ("gemma4",),
        shapes,
        block="vision_tower.encoder.layers.{}",
        tensor_names={
            "v.patch_embd": "vision_tower.patch_embedder.input_proj",
            POSITION_TABLE: "vision_tower.patch_embedder.position_embedding_table",
            **MATRICES,
            **{f"{role}.weight": f"{name}.linear.weight" for role, name in MATRICES.items()},
            "ln1": "input_layernorm",
            "attn_q_norm": "self_attn.q_norm",
            "attn_k_norm": "self_attn.k_norm",
            "attn_post_norm": "post_attention_layernorm",
            "ln2": "pre_feedforward_layernorm",
            "ffn_post_norm": "post_feedforward_layernorm",
            "v.std_bias": "vision_tower.std_bias",
            "v.std_scale": "vision_tower.std_scale",
            "mm.input_projection": "embed_vision.embedding_projection",
        },
        convert_tensor=channels_first,
    ),
    limits={"position_count": 2**16},
)
