"""Qwen3.5 and its successors: Gated DeltaNet layers, with a gated attention layer after every few.

Their RoPE is partial, and is M-RoPE: an image's tokens have positions on three axes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from luce.conf.schema.model import ShapesConfig
from luce.models.graph import Value
from luce.models.modeling.attention import apply_rope, attention_shape
from luce.models.modeling.decoder import Sublayer, decoder, with_mtp
from luce.models.modeling.family import Checkpoint, Family, Floats
from luce.models.modeling.ffn import gated_mlp
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, inconsistent
from luce.models.network import Network
from luce.models.ops.attention import Attention
from luce.models.ops.columns import split
from luce.models.ops.delta_net import GatedDeltaNet
from luce.models.ops.elementwise import sigmoid


def hybrid_decoder(model: ModelReader, ffn: Sublayer | None = None, delta_net: Sublayer | None = None) -> Network:
    ffn, mixer = ffn or mlp, partial(token_mixer, delta_net=delta_net)
    return with_mtp(decoder(model, [mixer, ffn]), model, [mtp_attention, ffn])


def token_mixer(layer: LayerReader, x: Value, delta_net: Sublayer | None = None) -> Value:
    by_interval = (layer.index + 1) % layer.model.count("full_attention_interval", default=4) != 0
    is_recurrent = layer.model.setting("attention.recurrent_layers", by_interval, layer.index)
    mixer = (delta_net or gated_delta_net) if is_recurrent else gated_attention
    return x + mixer(layer, layer.rms_norm("attn_norm", x))


def mtp_attention(layer: LayerReader, x: Value) -> Value:
    return x + gated_attention(layer, layer.rms_norm("attn_norm", x))


def gated_attention(layer: LayerReader, x: Value) -> Value:
    shape = attention_shape(layer)
    outputs = {"attn_q": 2 * shape.q_size, "attn_k": shape.kv_size, "attn_v": shape.kv_size}
    q_and_gate, k, v = layer.linears(x, outputs, merged="attn_qkv")
    q, gate = split(q_and_gate, [shape.head_dim, shape.head_dim])  # Each query head is followed by its gate.
    q = layer.rms_norm("attn_q_norm", q, shape.head_dim)
    k = layer.rms_norm("attn_k_norm", k, shape.head_dim)
    q, k = apply_rope(q, k, shape, sections=mrope_sections(layer.model))
    gated = Attention(q, k, v, shape.head_dim) * sigmoid(gate)
    return layer.linear("attn_output", gated, x.width)


def mrope_sections(model: ModelReader) -> tuple[int, int, int] | None:
    """A file lists a fourth section, which is empty. A model that reads no images may list none."""
    match model.setting("rope.dimension_sections", []):
        case []:
            return None
        case [int(time), int(height), int(width), *_] if all(0 <= size <= 256 for size in (time, height, width)):
            return time, height, width
    raise inconsistent("rope.dimension_sections does not list the sections of three axes")


@dataclass(frozen=True)
class DeltaNetShape:
    key_heads: int
    value_heads: int
    head_dim: int

    @property
    def value_size(self) -> int:
        return self.value_heads * self.head_dim

    @property
    def qkv_size(self) -> int:
        return 2 * self.key_heads * self.head_dim + self.value_size


def delta_net_shape(model: ModelReader) -> DeltaNetShape:
    shape = DeltaNetShape(*(model.count(f"ssm.{key}") for key in ("group_count", "time_step_rank", "state_size")))
    if shape.value_heads % shape.key_heads:
        raise inconsistent(f"{shape.value_heads} DeltaNet value heads cannot share {shape.key_heads} key heads")
    if model.count("ssm.inner_size", default=shape.value_size) != shape.value_size:
        raise inconsistent("its DeltaNet key heads and value heads differ in size")
    return shape


def gated_delta_net(layer: LayerReader, x: Value) -> Value:
    shape = delta_net_shape(layer.model)
    qkv, z = layer.linears(x, {"attn_qkv": shape.qkv_size, "attn_gate": shape.value_size}, merged="attn_qkv_gate")
    gates = dict.fromkeys(("ssm_beta", "ssm_alpha"), shape.value_heads)
    beta, alpha = layer.linears(x, gates, merged="ssm_beta_alpha")
    return layer.linear("ssm_out", delta_rule(layer, qkv, z, beta, alpha), x.width)


def delta_rule(
    layer: LayerReader, qkv: Value, z: Value, beta: Value, alpha: Value, *, grouped_heads: bool = False
) -> Value:
    model, shape = layer.model, delta_net_shape(layer.model)
    return GatedDeltaNet(
        qkv,
        z,
        beta,
        alpha,
        shape.key_heads,
        shape.value_heads,
        shape.head_dim,
        conv_weight=layer.weight("ssm_conv1d", shape.qkv_size, model.count("ssm.conv_kernel", minimum=2)),
        decay=layer.tensor("ssm_a", shape.value_heads),
        dt_bias=layer.tensor("ssm_dt.bias", shape.value_heads),
        norm_weight=layer.weight("ssm_norm", shape.head_dim),
        eps=model.eps,
        grouped_heads=grouped_heads,
    )


def mlp(layer: LayerReader, x: Value) -> Value:
    return x + gated_mlp(layer, layer.rms_norm("post_attention_norm", x))


def convert_tensor(role: str, values: Floats, shapes: ShapesConfig) -> Floats:
    def reorder_value_heads(rows: Floats) -> Floats:
        """A checkpoint groups the value heads by their key head. In GGUF, head h reads key head h % key_heads."""
        grouped = rows.reshape(shapes.key_heads, shapes.value_heads // shapes.key_heads, -1)
        return grouped.swapaxes(0, 1).reshape(rows.shape)

    if role.endswith("norm") and role != "ssm_norm":  # A checkpoint's norm weights are centred on zero.
        return values + 1
    if role == "ssm_a":
        return reorder_value_heads(-np.exp(values, dtype=np.float64).astype(np.float32))
    if role in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt.bias"):
        return reorder_value_heads(values)
    if role in ("attn_qkv", "ssm_conv1d"):
        first_value = 2 * shapes.key_heads * shapes.ssm_head_dim
        return np.concatenate([values[:first_value], reorder_value_heads(values[first_value:])])
    return reorder_value_heads(values.T).T if role == "ssm_out" else values


def read_delta_net_shapes(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    if layer_types := config.get("layer_types"):
        shapes.attention_interval = layer_types.index("full_attention") + 1
    else:
        shapes.attention_interval = config.get("full_attention_interval", 4)
    shapes.key_heads = config["linear_num_key_heads"]
    shapes.value_heads = config["linear_num_value_heads"]
    shapes.ssm_head_dim = config["linear_key_head_dim"]
    shapes.conv_kernel = config["linear_conv_kernel_dim"]
    rope = config.get("rope_scaling") or config.get("rope_parameters", {})
    shapes.rope_sections = list(rope.get("mrope_section", ()))


def file_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By default, M-RoPE deals a head's pairs evenly among time, height and width."""
    if "rope.dimension_sections" in settings:
        return {}
    pairs = settings["rope.dimension_count"] // 2
    return {"rope.dimension_sections": [*(len(range(axis, pairs, 3)) for axis in range(3)), 0]}


CHECKPOINT = Checkpoint(
    "qwen3_5",
    convert_tensor,
    read_delta_net_shapes,
    config_defaults={"partial_rotary_factor": 0.25},
    tensor_names={
        "attn_qkv": ("linear_attn.in_proj_qkv.weight",),
        "attn_gate": ("linear_attn.in_proj_z.weight",),
        "ssm_alpha": ("linear_attn.in_proj_a.weight",),
        "ssm_beta": ("linear_attn.in_proj_b.weight",),
        "ssm_a": ("linear_attn.A_log",),
        "ssm_dt.bias": ("linear_attn.dt_bias",),
        "ssm_conv1d": ("linear_attn.conv1d.weight",),
        "ssm_norm": ("linear_attn.norm.weight",),
        "ssm_out": ("linear_attn.out_proj.weight",),
    },
)
FAMILY = Family(
    "qwen35", hybrid_decoder, CHECKPOINT, limits={"full_attention_interval": 512}, file_settings=file_settings
)
