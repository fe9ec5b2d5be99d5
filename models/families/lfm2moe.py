"""LFM2-8B-A1B and its kin: LFM2's token mixers, and after a few dense layers, experts with sigmoid routing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from luce.conf.schema.model import ShapesConfig
from luce.models.families import lfm2
from luce.models.graph import Value
from luce.models.modeling.family import Family
from luce.models.modeling.ffn import SIGMOID, routed_experts, sigmoid_routes, swiglu_sublayer
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, unsupported
from luce.models.network import Network


def network(model: ModelReader) -> Network:
    model.require("expert_gating_func", SIGMOID)
    model.require("expert_weights_norm", True)
    return lfm2.network(model, feed_forward)


def feed_forward(layer: LayerReader, x: Value) -> Value:
    if layer.index < layer.model.count("leading_dense_block_count", default=0, minimum=0):
        return swiglu_sublayer(layer, x)
    normed = layer.rms_norm("ffn_norm", x)
    return x + routed_experts(layer, normed, sigmoid_routes(layer, normed))


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    lfm2.read_mixers(config, shapes)
    if not config.get("use_expert_bias", True):
        raise unsupported("routing with no selection bias (use_expert_bias = false)")
    shapes.metadata |= {
        "leading_dense_block_count": config["num_dense_layers"],
        "expert_gating_func": SIGMOID,
        "expert_weights_norm": config.get("norm_topk_prob", True),
        "expert_weights_scale": float(config.get("routed_scaling_factor", 1)),
    }


TENSOR_NAMES = {
    **lfm2.CHECKPOINT.tensor_names,
    "ffn_gate_inp": ("feed_forward.gate.weight",),
    "exp_probs_b.bias": ("feed_forward.expert_bias",),
    **{f"ffn_{part}_exps": (f"feed_forward.experts.{{}}.{name}.weight",) for part, name in lfm2.FFN_MATRICES.items()},
}
FAMILY = Family(
    "lfm2moe",
    network,
    replace(lfm2.CHECKPOINT, model_type="lfm2_moe", read_config=read_config, tensor_names=TENSOR_NAMES),
    applied_settings=("expert_count",),
    limits={**lfm2.FAMILY.limits, "leading_dense_block_count": 512},
)
