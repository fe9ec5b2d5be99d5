"""gpt-oss: sliding-window and global layers in turn, attention sinks, and experts with a clamped SwiGLU.

Every projection has a bias, the router's and the experts' included.
"""

from collections.abc import Mapping
from typing import Any

from gguf import GGMLQuantizationType

from luce.conf.schema.model import ShapesConfig
from luce.models.graph import Value
from luce.models.modeling.attention import YARN_SETTINGS, apply_rope, attention_shape, project_qkv, read_yarn
from luce.models.modeling.decoder import decoder
from luce.models.modeling.family import Checkpoint, Family, StoredPart
from luce.models.modeling.ffn import expert_linear, experts_per_token
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, unsupported
from luce.models.network import Network
from luce.models.ops.attention import Attention
from luce.models.ops.elementwise import ClampedSwiglu, SwigluClamp
from luce.models.ops.moe import CombineExperts, Route
from luce.models.tensor import Tensor

# No GGUF key records it.
CLAMP = SwigluClamp(limit=7.0, alpha=1.702, up_offset=1.0)
DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


def network(model: ModelReader) -> Network:
    model.require("attention.sliding_window_pattern", 2)
    return decoder(model, [attention, moe])


def attention(layer: LayerReader, x: Value) -> Value:
    shape = attention_shape(layer, sliding=layer.index % 2 == 0)
    q, k, v = project_qkv(layer, layer.rms_norm("attn_norm", x), shape, bias=True)
    q, k = apply_rope(q, k, shape, yarn=read_yarn(layer.model, shape, truncate=False))
    attended = Attention(q, k, v, shape.head_dim, window=shape.window, sinks=layer.weight("attn_sinks", shape.heads))
    return x + layer.linear("attn_output", attended, x.width, bias=True)


def moe(layer: LayerReader, x: Value) -> Value:
    normed = layer.rms_norm("post_attention_norm", x)
    logits = layer.linear("ffn_gate_inp", normed, layer.model.count("expert_count"), bias=True)
    routes, size = Route(logits, experts_per_token(layer)), layer.count("expert_feed_forward_length")
    gate = expert_linear(layer, "ffn_gate_exps", normed, routes, (size, x.width), bias=True)
    up = expert_linear(layer, "ffn_up_exps", normed, routes, (size, x.width), bias=True)
    down = expert_linear(layer, "ffn_down_exps", ClampedSwiglu(gate, up, CLAMP), routes, (x.width, size), bias=True)
    return x + CombineExperts(down, routes)


def complete_config(config: dict[str, Any]) -> dict[str, Any]:
    """Drops `layer_types`, since the family implies the pattern, and both types share all their other settings."""
    alternating = [("sliding_attention", "full_attention")[layer % 2] for layer in range(config["num_hidden_layers"])]
    if config.get("layer_types", alternating) != alternating:
        raise unsupported("sliding windows in other layers than every second")
    rope = {} if "rope_scaling" in config else {"rope_parameters": DEFAULT_ROPE}
    return rope | {key: value for key, value in config.items() if key != "layer_types"}


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    for key, applied in (("swiglu_limit", CLAMP.limit), ("swiglu_alpha", CLAMP.alpha)):
        if config.get(key, applied) != applied:
            raise unsupported(f"{key} = {config[key]!r}")
    shapes.metadata["attention.sliding_window"] = config["sliding_window"]
    shapes.metadata["expert_feed_forward_length"] = config["intermediate_size"]
    if config["rope_type"] == "yarn":
        shapes.metadata["rope.scaling.yarn_truncate"] = bool(config.get("truncate", True))


def find_experts(role: str, tensor: Tensor, shapes: ShapesConfig) -> StoredPart | None:
    """A checkpoint interleaves the outputs of gate and up. It transposes its matrices, unless they are MXFP4."""
    if "_exps" not in role:
        return None
    projection, (experts, outputs, *inputs) = role.split("_")[1], tensor.shape
    name, step = ("mlp.experts.down_proj", 1) if projection == "down" else ("mlp.experts.gate_up_proj", 2)
    own = slice(int(projection == "up"), None, step)
    if role.endswith(".bias"):
        return StoredPart(f"{name}_bias", (experts, step * outputs), lambda values: values[:, own])
    if tensor.type is GGMLQuantizationType.MXFP4:
        return StoredPart(name, (experts, step * outputs, *inputs), lambda values: values[:, own])
    return StoredPart(name, (experts, *inputs, step * outputs), lambda values: values.swapaxes(1, 2)[:, own])


FAMILY = Family(
    "gpt-oss",
    network,
    Checkpoint(
        "gpt_oss",
        read_config=read_config,
        config_defaults={"rope_theta": 1.5e5},
        complete_config=complete_config,
        tensor_names={
            "attn_sinks": ("self_attn.sinks",),
            "attn_output.bias": ("self_attn.o_proj.bias",),
            "ffn_gate_inp": ("mlp.router.weight",),
            "ffn_gate_inp.bias": ("mlp.router.bias",),
        },
        find_part=find_experts,
        quant_methods=("mxfp4",),
    ),
    applied_settings=("expert_count", "attention.sliding_window", *YARN_SETTINGS),
)
