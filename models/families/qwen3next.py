"""Qwen3-Next and Qwen3-Coder-Next: qwen35moe, but with DeltaNet's value heads and gates grouped by their key head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from luce.conf.schema.model import ShapesConfig
from luce.models.families import qwen3moe, qwen35, qwen35moe
from luce.models.graph import Value
from luce.models.modeling.family import Family, Floats, StoredPart
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader
from luce.models.network import Network
from luce.models.ops.columns import concat, split
from luce.models.tensor import Tensor


def network(model: ModelReader) -> Network:
    return qwen35.hybrid_decoder(model, qwen35moe.moe, gated_delta_net)


def gated_delta_net(layer: LayerReader, x: Value) -> Value:
    shape = qwen35.delta_net_shape(layer.model)
    group = shape.value_heads // shape.key_heads
    if layer.has("ssm_in"):  # Early files keep the checkpoint's order, which is [q | k | v | z] for each key head.
        projected = layer.linear("ssm_in", x, shape.qkv_size + shape.value_size)
        q, k, v, z = split(projected, [heads * shape.head_dim for heads in (1, 1, group, group)])
        qkv = concat([q, k, v])
    else:
        qkv, z = layer.linear("attn_qkv", x, shape.qkv_size), layer.linear("attn_gate", x, shape.value_size)
    beta, alpha = split(layer.linear("ssm_ba", x, 2 * shape.value_heads), [group, group])
    return layer.linear("ssm_out", qwen35.delta_rule(layer, qkv, z, beta, alpha, grouped_heads=True), x.width)


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    qwen35.read_delta_net_shapes(config, shapes)
    qwen3moe.check_routing(config, shapes)


def find_part(role: str, tensor: Tensor, shapes: ShapesConfig) -> StoredPart | None:
    """Takes `attn_qkv` and `attn_gate` out of the one matrix that a checkpoint has for both."""
    if role not in ("attn_qkv", "attn_gate"):
        return None
    group = shapes.value_heads // shapes.key_heads

    def extract(rows: Floats) -> Floats:
        by_key_head = rows.reshape(shapes.key_heads, 2 + 2 * group, -1)
        *qkv, z = np.split(by_key_head, [1, 2, 2 + group], axis=1)
        return np.concatenate([part.ravel() for part in (qkv if role == "attn_qkv" else [z])])

    outputs = 2 * (shapes.key_heads + shapes.value_heads) * shapes.ssm_head_dim
    return StoredPart("linear_attn.in_proj_qkvz.weight", (outputs, shapes.hidden_size), extract)


def convert_tensor(role: str, values: Floats, shapes: ShapesConfig) -> Floats:
    """Unlike Qwen3.5's, the value heads keep their order."""
    if role == "ssm_a":
        return -np.exp(values, dtype=np.float64).astype(np.float32)
    return qwen35.convert_tensor(role, values, shapes) if role.endswith("norm") else values


FAMILY = Family(
    "qwen3next",
    network,
    replace(
        qwen35.CHECKPOINT,
        model_type="qwen3_next",
        convert_tensor=convert_tensor,
        read_config=read_config,
        config_defaults={**qwen35.CHECKPOINT.config_defaults, "norm_topk_prob": True},
        tensor_names={**qwen35.CHECKPOINT.tensor_names, "ssm_ba": ("linear_attn.in_proj_ba.weight",)},
        find_part=find_part,
    ),
    applied_settings=("expert_count",),
    limits=qwen35.FAMILY.limits,
)
