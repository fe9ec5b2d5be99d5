"""Nemotron 3 Nano and 3.5 Lightning: Nemotron-H whose FFNs are mixtures of experts. nemotron_h.py imports both."""

from luce.models.families import nemotron_h
from luce.models.graph import Value
from luce.models.modeling.decoder import with_mtp
from luce.models.modeling.family import Family
from luce.models.modeling.ffn import expert_linear, sigmoid_routes
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, unsupported
from luce.models.network import Network
from luce.models.ops.elementwise import squared_relu
from luce.models.ops.moe import CombineExperts


def network(model: ModelReader) -> Network:
    if model.setting("moe_latent_size", 0):
        raise unsupported("latent experts (moe_latent_size)")
    model.require("expert_weights_norm", True)
    return with_mtp(nemotron_h.network(model, moe), model, [mtp_attention, mtp_moe])


def moe(layer: LayerReader, x: Value) -> Value:
    shared = nemotron_h.mlp(layer, x, layer.count("expert_shared_feed_forward_length"), suffix="_shexp")
    routes, size = sigmoid_routes(layer, x), layer.count("expert_feed_forward_length")
    up = expert_linear(layer, "ffn_up_exps", x, routes, (size, x.width))
    down = expert_linear(layer, "ffn_down_exps", squared_relu(up), routes, (x.width, size))
    return shared + CombineExperts(down, routes)


def mtp_attention(layer: LayerReader, x: Value) -> Value:
    return x + nemotron_h.attention(layer, layer.rms_norm("attn_norm", x))


def mtp_moe(layer: LayerReader, x: Value) -> Value:
    return x + moe(layer, layer.rms_norm("post_attention_norm", x))


FAMILY = Family("nemotron_h_moe", network, applied_settings=("expert_count",))
