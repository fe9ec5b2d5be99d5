"""Laguna: three sliding-window layers after each global layer, a gate for every head, and sigmoid routing."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from luce.conf.schema.model import ShapesConfig
from luce.models.graph import Value
from luce.models.modeling.attention import apply_rope, attention_shape, project_qkv, read_yarn
from luce.models.modeling.decoder import decoder
from luce.models.modeling.family import Checkpoint, Family
from luce.models.modeling.ffn import SIGMOID, gated_mlp, routed_experts, shared_expert, sigmoid_routes
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader
from luce.models.network import Network
from luce.models.ops.attention import Attention
from luce.models.ops.elementwise import softplus


def network(model: ModelReader) -> Network:
    model.require("expert_gating_func", SIGMOID)
    model.require("expert_weights_norm", True)
    return decoder(model, [attention, feed_forward])


def attention(layer: LayerReader, x: Value) -> Value:
    shape = attention_shape(layer, sliding=is_sliding(layer))
    normed = layer.rms_norm("attn_norm", x)
    gate = layer.linear("attn_gate", normed, shape.heads)
    q, k, v = project_qkv(layer, normed, shape)
    q = layer.rms_norm("attn_q_norm", q, shape.head_dim)
    k = layer.rms_norm("attn_k_norm", k, shape.head_dim)
    # Files of one model disagree on the magnitude.
    yarn = None if shape.window else read_yarn(layer.model, shape, reads_magnitude=False)
    q, k = apply_rope(q, k, shape, yarn=yarn)
    gated = Attention(q, k, v, shape.head_dim, window=shape.window) * softplus(gate)
    return x + layer.linear("attn_output", gated, x.width)


def feed_forward(layer: LayerReader, x: Value, shared_size: int | None = None) -> Value:
    normed = layer.rms_norm("ffn_norm", x)
    if layer.index < layer.model.count("leading_dense_block_count", minimum=0):
        return x + gated_mlp(layer, normed)
    shared = shared_expert(layer, normed, shared_size)
    return x + (shared + routed_experts(layer, normed, sigmoid_routes(layer, normed)))


def is_sliding(layer: LayerReader) -> bool:
    """The pattern either lists the sliding layers, or is the period of the global ones."""
    model, key = layer.model, "attention.sliding_window_pattern"
    if not model.count("attention.sliding_window", default=0, minimum=0):
        return False
    if isinstance(model.setting(key, 4), list):
        return bool(model.setting(key, layer=layer.index))
    return layer.index % model.count(key, default=4) != 0


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    shapes.metadata |= {"expert_gating_func": SIGMOID, "expert_weights_norm": True}
    if mlp_types := config.get("mlp_layer_types"):
        shapes.metadata["leading_dense_block_count"] = len(list(takewhile(lambda kind: kind == "dense", mlp_types)))


FAMILY = Family(
    "laguna",
    network,
    Checkpoint(
        "laguna",
        read_config=read_config,
        tensor_names={
            "attn_gate": ("self_attn.g_proj.weight",),
            "exp_probs_b.bias": ("mlp.gate.e_score_correction_bias", "mlp.experts.e_score_correction_bias"),
        },
    ),
    applied_settings=("expert_count", "attention.sliding_window", "rope.scaling.type", "rope.scaling.factor"),
    limits={"leading_dense_block_count": 512},
)
