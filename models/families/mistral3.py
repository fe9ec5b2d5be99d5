"""Devstral Small 2, Ministral 3 and Mistral Small 3: Llama with YaRN, and queries that grow with their position."""

from collections.abc import Mapping
from dataclasses import replace
from math import log
from typing import Any

from luce.conf.schema.model import ShapesConfig
from luce.models.families.llama import interleave_rope_pairs
from luce.models.graph import Value
from luce.models.modeling.attention import (
    YARN_SETTINGS,
    AttentionShape,
    apply_rope,
    attention_shape,
    project_qkv,
    read_yarn,
)
from luce.models.modeling.decoder import decoder
from luce.models.modeling.family import Checkpoint, Family
from luce.models.modeling.ffn import swiglu_sublayer
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, unsupported
from luce.models.network import Network
from luce.models.ops.attention import Attention, Temperature, Yarn


def network(model: ModelReader) -> Network:
    return decoder(model, [attention, swiglu_sublayer])


def attention(layer: LayerReader, x: Value) -> Value:
    shape = attention_shape(layer)
    q, k, v = project_qkv(layer, layer.rms_norm("attn_norm", x), shape)
    q, k = apply_rope(q, k, shape, interleaved=True, yarn=yarn(layer.model, shape))
    attended = Attention(q, k, v, shape.head_dim, temperature=temperature(layer.model))
    return x + layer.linear("attn_output", attended, x.width)


def yarn(model: ModelReader, shape: AttentionShape) -> Yarn | None:
    """The published models set `mscale_all_dim` to 1, which cancels YaRN's mscale."""
    if not (usual := read_yarn(model, shape, reads_magnitude=False)):
        return None
    mscale_all_dim = model.real("rope.scaling.yarn_log_multiplier", minimum=0.0, maximum=1e3, default=0.0)
    return replace(usual, magnitude=usual.magnitude / (1 + 0.1 * mscale_all_dim * log(usual.factor)))


def temperature(model: ModelReader) -> Temperature:
    beta = model.real("attention.temperature_scale", minimum=0.0, maximum=1e3, default=0.0)
    return Temperature(beta, model.count("rope.scaling.original_context_length")) if beta else Temperature()


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    if config.get("quantization_config", {}).get("weight_block_size"):
        raise unsupported("FP8 weights with a scale for each block")
    if "attention_factor" in config or config.get("mscale", 1) != 1:
        raise unsupported("a YaRN with its own mscale")
    if "mscale" in config and "mscale_all_dim" in config:
        shapes.metadata["rope.scaling.yarn_log_multiplier"] = float(config["mscale_all_dim"])
    if beta := config.get("llama_4_scaling_beta"):
        shapes.metadata["attention.temperature_scale"] = float(beta)
        shapes.metadata["rope.scaling.original_context_length"] = config["original_max_position_embeddings"]
    if "sliding_window" in config:
        shapes.metadata["attention.sliding_window"] = config["sliding_window"]


FAMILY = Family(
    "mistral3",
    network,
    Checkpoint(
        "ministral3", interleave_rope_pairs, read_config, other_model_types=("mistral",), quant_methods=("fp8",)
    ),
    applied_settings=YARN_SETTINGS,
)
