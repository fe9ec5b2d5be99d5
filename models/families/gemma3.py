"""Gemma 3: five sliding-window layers before each global layer, and an RMSNorm on both sides of each sublayer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from luce.conf.schema.model import ShapesConfig
from luce.models.graph import Value
from luce.models.modeling.attention import (
    YARN_SETTINGS,
    apply_rope,
    attention_shape,
    is_sliding,
    project_qkv,
    read_rope_scaling,
)
from luce.models.modeling.decoder import decoder
from luce.models.modeling.family import Checkpoint, Family, Floats
from luce.models.modeling.ffn import gated_mlp
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import LIMITS, ModelReader
from luce.models.network import Network
from luce.models.ops.attention import Attention
from luce.models.ops.elementwise import gelu_tanh

GLOBAL_PERIOD = 6
SLIDING_ROPE_BASE = 1e4
# The 27B scales its scores by the hidden size over the heads. No key of llama.cpp's files records that.
LAYERS_OF_27B = 62
SANDWICH_NORMS = {
    "ffn_norm": ("pre_feedforward_layernorm.weight",),
    "post_ffw_norm": ("post_feedforward_layernorm.weight",),
}
# The published configs leave out every value that equals transformers' default.
CONFIG_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "sliding_window_pattern": GLOBAL_PERIOD,
    "rope_theta": 1e6,
    "rope_local_base_freq": SLIDING_ROPE_BASE,
}


def network(model: ModelReader) -> Network:
    softcap = model.real("final_logit_softcapping", minimum=0.0, maximum=1e6, default=0.0)
    return decoder(model, [attention, mlp], embedding_scale=model.hidden_size**0.5, logit_softcap=softcap)


def attention(layer: LayerReader, x: Value) -> Value:
    model, shape = layer.model, attention_shape(layer, sliding=is_sliding(layer, GLOBAL_PERIOD))
    if shape.window and not model.setting("rope.freq_base_swa", 0):
        shape = replace(shape, rope_base=SLIDING_ROPE_BASE)
    q, k, v = project_qkv(layer, layer.rms_norm("attn_norm", x), shape)
    q = layer.rms_norm("attn_q_norm", q, shape.head_dim)
    k = layer.rms_norm("attn_k_norm", k, shape.head_dim)
    q, k = apply_rope(q, k, shape, yarn=None if shape.window else read_rope_scaling(model, shape))
    usual_scale = (x.width / shape.heads if model.layers == LAYERS_OF_27B else shape.head_dim) ** -0.5
    scale = model.real("attention.scale", minimum=1e-6, maximum=1e3, default=usual_scale)
    attended = Attention(q, k, v, shape.head_dim, scale, shape.window)
    return x + layer.rms_norm("post_attention_norm", layer.linear("attn_output", attended, x.width))


def mlp(layer: LayerReader, x: Value) -> Value:
    return x + layer.rms_norm("post_ffw_norm", gated_mlp(layer, layer.rms_norm("ffn_norm", x), gelu_tanh))


def complete_config(config: dict[str, Any]) -> dict[str, Any]:
    """The published configs predate `layer_types`, and their `rope_scaling` is for the global layers alone."""
    period, given = config["sliding_window_pattern"], config.get("rope_parameters", {})
    layers = range(1, min(config["num_hidden_layers"], LIMITS["block_count"]) + 1)
    layer_types = ["sliding_attention" if number % period else "full_attention" for number in layers]
    rope = {
        "full_attention": given.get("full_attention", {}) | config.get("rope_scaling", {}),
        "sliding_attention": {"rope_theta": config["rope_local_base_freq"]} | given.get("sliding_attention", {}),
    }
    return {"layer_types": layer_types} | config | {"rope_parameters": rope, "rope_scaling": {}}


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    shapes.metadata["final_logit_softcapping"] = float(config.get("final_logit_softcapping", 0))
    shapes.metadata["attention.scale"] = float(config["query_pre_attn_scalar"]) ** -0.5


def add_one_to_norms(role: str, values: Floats, shapes: ShapesConfig) -> Floats:
    return values + 1 if role.endswith("norm") else values


FAMILY = Family(
    "gemma3",
    network,
    Checkpoint(
        "gemma3",
        add_one_to_norms,
        read_config,
        CONFIG_DEFAULTS,
        SANDWICH_NORMS,
        activations=("gelu_pytorch_tanh",),
        complete_config=complete_config,
    ),
    applied_settings=("attention.sliding_window", "attention.scale", *YARN_SETTINGS),
)
