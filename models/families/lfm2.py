"""LFM2 and LFM2.5: gated short convolutions, with Qwen3's attention in a few layers."""

from collections.abc import Mapping
from typing import Any

from luce.conf.schema.model import ShapesConfig
from luce.models.families import qwen3
from luce.models.graph import Value
from luce.models.modeling.decoder import Sublayer, decoder
from luce.models.modeling.family import Checkpoint, Family
from luce.models.modeling.ffn import swiglu_sublayer
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, unsupported
from luce.models.network import Network
from luce.models.ops.columns import split
from luce.models.ops.short_conv import GatedShortConv


def network(model: ModelReader, ffn: Sublayer = swiglu_sublayer) -> Network:
    """Despite its name, `token_embd_norm` is the final norm."""
    return decoder(model, [token_mixer, ffn], final_norm_role="token_embd_norm")


def token_mixer(layer: LayerReader, x: Value) -> Value:
    if layer.count("attention.head_count_kv", minimum=0):
        return qwen3.attention(layer, x)
    projected = layer.linear("shortconv.in_proj", layer.rms_norm("attn_norm", x), 3 * x.width)
    input_gate, output_gate, inputs = split(projected, [x.width] * 3)
    weight = layer.weight("shortconv.conv", x.width, layer.model.count("shortconv.l_cache", minimum=2))
    return x + layer.linear("shortconv.out_proj", GatedShortConv(inputs, input_gate, output_gate, weight), x.width)


def complete_config(config: dict[str, Any]) -> dict[str, Any]:
    layers = range(config["num_hidden_layers"])
    by_index = ["full_attention" if layer in config.get("full_attn_idxs", layers) else "conv" for layer in layers]
    tied = config.get("tie_embedding", config["tie_word_embeddings"])
    return {"layer_types": by_index, **config, "rms_norm_eps": config["norm_eps"], "tie_word_embeddings": tied}


def read_mixers(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    if config.get("conv_bias"):
        raise unsupported("biases in its convolutions (conv_bias)")
    shapes.metadata["attention.head_count_kv"] = [shapes.kv_heads * (kind != "conv") for kind in config["layer_types"]]
    shapes.metadata["shortconv.l_cache"] = config.get("conv_L_cache", 3)


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    """The config may give the size of an ungated FFN, from which the gated one's follows as in Llama 2."""
    read_mixers(config, shapes)
    shapes.ffn = config.get("block_ff_dim", shapes.ffn)
    if config.get("block_auto_adjust_ff_dim", True):
        size = int(config.get("block_ffn_dim_multiplier", 1) * (2 * shapes.ffn // 3))
        shapes.ffn = size + -size % config.get("block_multiple_of", 256)


# The names of an FFN's matrices in a checkpoint.
FFN_MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}
CHECKPOINT = Checkpoint(
    "lfm2",
    read_config=read_config,
    config_defaults={"tie_word_embeddings": True, "norm_eps": 1e-5, "rope_theta": 1e6},
    tensor_names={
        "token_embd_norm": ("embedding_norm.weight",),
        "attn_norm": ("operator_norm.weight",),
        "attn_output": ("self_attn.out_proj.weight",),
        **{f"attn_{part}_norm": (f"self_attn.{part}_layernorm.weight",) for part in "qk"},
        **{f"shortconv.{part}": (f"conv.{part}.weight",) for part in ("in_proj", "conv", "out_proj")},
        "ffn_norm": ("ffn_norm.weight",),
        **{f"ffn_{part}": (f"feed_forward.{name}.weight",) for part, name in FFN_MATRICES.items()},
    },
    complete_config=complete_config,
)
FAMILY = Family("lfm2", network, CHECKPOINT, limits={"shortconv.l_cache": 16})
