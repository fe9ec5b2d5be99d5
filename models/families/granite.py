"""Granite 3 and the dense Granite 4 models: Llama with the four multipliers of the maximal update parametrization."""

from collections.abc import Mapping
from typing import Any

from luce.conf.schema.model import ShapesConfig
from luce.models.families.llama import interleave_rope_pairs
from luce.models.graph import Value
from luce.models.modeling.attention import apply_rope, attention_shape, project_qkv
from luce.models.modeling.decoder import decoder
from luce.models.modeling.family import Checkpoint, Family
from luce.models.modeling.ffn import gated_mlp
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader
from luce.models.network import Network
from luce.models.ops.attention import Attention
from luce.models.ops.elementwise import Scale

# By config.json's key.
MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def network(model: ModelReader) -> Network:
    """Unlike other families, Granite divides by `logit_scale`."""
    embedding_scale, divisor = multiplier(model, "embedding_scale"), multiplier(model, "logit_scale")
    return decoder(model, [attention, mlp], embedding_scale=embedding_scale, logit_scale=1 / divisor)


def attention(layer: LayerReader, x: Value) -> Value:
    shape = attention_shape(layer)
    q, k, v = project_qkv(layer, layer.rms_norm("attn_norm", x), shape)
    if layer.model.setting("rope.scaling.finetuned", True):  # llama.cpp uses this key to turn RoPE off.
        q, k = apply_rope(q, k, shape, interleaved=True)
    scale = multiplier(layer.model, "attention.scale", default=shape.head_dim**-0.5)
    output = layer.linear("attn_output", Attention(q, k, v, shape.head_dim, scale), x.width)
    return x + Scale(output, multiplier(layer.model, "residual_scale"))


def mlp(layer: LayerReader, x: Value) -> Value:
    return x + Scale(gated_mlp(layer, layer.rms_norm("ffn_norm", x)), multiplier(layer.model, "residual_scale"))


def multiplier(model: ModelReader, key: str, default: float = 1.0) -> float:
    """A value of 0 means that the key is unset."""
    return model.real(key, minimum=1e-6, maximum=1e6) if model.setting(key, 0) else default


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    shapes.metadata |= {key: float(config.get(name, 1)) for name, key in MULTIPLIERS.items()}


FAMILY = Family(
    "granite",
    network,
    Checkpoint("granite", interleave_rope_pairs, read_config),
    applied_settings=("attention.scale",),
)
