"""Qwen3.5's token mixers, with a mixture of experts in every layer. A sigmoid gate weighs the shared expert."""

from dataclasses import replace

from luce.models.families import qwen35
from luce.models.graph import Value
from luce.models.modeling.family import Family
from luce.models.modeling.ffn import experts_per_token, routed_experts, router_logits, shared_expert
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader
from luce.models.network import Network
from luce.models.ops.elementwise import sigmoid
from luce.models.ops.linear import Linear
from luce.models.ops.moe import Route


def network(model: ModelReader) -> Network:
    return qwen35.hybrid_decoder(model, ffn=moe)


def moe(layer: LayerReader, x: Value) -> Value:
    normed = layer.rms_norm("post_attention_norm", x)
    shared_gate = Linear(normed, layer.weight("ffn_gate_inp_shexp", x.width))
    shared = shared_expert(layer, normed) * sigmoid(shared_gate)
    routes = Route(router_logits(layer, normed), experts_per_token(layer))
    return x + (shared + routed_experts(layer, normed, routes))


FAMILY = Family(
    "qwen35moe",
    network,
    replace(qwen35.CHECKPOINT, model_type="qwen3_5_moe"),
    applied_settings=("expert_count",),
    limits=qwen35.FAMILY.limits,
    file_settings=qwen35.file_settings,
)
