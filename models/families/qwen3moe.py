"""Qwen3-30B-A3B and Qwen3-Coder-30B-A3B: Qwen3's attention, and a mixture of experts with no shared expert."""

from collections.abc import Mapping
from typing import Any

from luce.conf.schema.model import ShapesConfig
from luce.models.families import qwen3
from luce.models.graph import Value
from luce.models.modeling.attention import YARN_SETTINGS
from luce.models.modeling.decoder import decoder
from luce.models.modeling.family import Checkpoint, Family
from luce.models.modeling.ffn import experts_per_token, routed_experts, router_logits
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, unsupported
from luce.models.network import Network
from luce.models.ops.moe import Route


def network(model: ModelReader) -> Network:
    return decoder(model, [qwen3.attention, moe])


def moe(layer: LayerReader, x: Value) -> Value:
    normed = layer.rms_norm("ffn_norm", x)
    routes = Route(router_logits(layer, normed), experts_per_token(layer))
    return x + routed_experts(layer, normed, routes)


def check_routing(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    """GGUF files of this family have no key for either variant."""
    if not config.get("norm_topk_prob"):
        raise unsupported("routing weights that are not normalized (norm_topk_prob = false)")
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        raise unsupported("dense layers between its MoE layers")


FAMILY = Family(
    "qwen3moe",
    network,
    Checkpoint("qwen3_moe", read_config=check_routing),
    applied_settings=("expert_count", *YARN_SETTINGS),
)
