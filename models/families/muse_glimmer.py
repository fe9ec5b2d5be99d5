"""Muse Glimmer: gated attention, an RMSNorm on both sides of each sublayer, and no RoPE in the global layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from luce.conf.schema.model import ShapesConfig
from luce.models.families.gemma3 import SANDWICH_NORMS
from luce.models.families.llama import interleave_rope_pairs
from luce.models.graph import Block, Value
from luce.models.modeling.attention import apply_rope, attention_shape, is_sliding, project_qkv
from luce.models.modeling.decoder import decoder
from luce.models.modeling.family import Checkpoint, Family, Floats
from luce.models.modeling.ffn import gated_mlp
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, unsupported
from luce.models.network import Network
from luce.models.ops.attention import Attention
from luce.models.ops.elementwise import sigmoid
from luce.models.ops.norms import RmsNorm

GLOBAL_PERIOD = 4
# No GGUF key records it.
POST_NORM_EPS = 1e-8


def network(model: ModelReader) -> Network:
    scale = model.real("logit_scale", minimum=1e-6, maximum=1e6)
    softcap = model.real("final_logit_softcapping", minimum=0.0, maximum=1e6, default=30.0)
    plain = decoder(model, [attention, mlp], logit_scale=scale, logit_softcap=softcap)
    normed = Block.trace(lambda _: RmsNorm(plain.embedding(), model.hidden_size, model.eps), width=0)
    return replace(plain, embedding=normed)


def attention(layer: LayerReader, x: Value) -> Value:
    shape = attention_shape(layer, sliding=is_sliding(layer, GLOBAL_PERIOD))
    normed = layer.rms_norm("attn_norm", x)
    q, k, v = project_qkv(layer, normed, shape)
    gate = layer.linear("attn_gate", normed, shape.q_size)
    q = layer.rms_norm("attn_q_norm", q, shape.head_dim)
    k = layer.rms_norm("attn_k_norm", k, shape.head_dim)
    if shape.window:
        q, k = apply_rope(q, k, shape, interleaved=True)
    gated = Attention(q, k, v, shape.head_dim, window=shape.window) * sigmoid(gate)
    return x + post_norm(layer, "post_attention_norm", layer.linear("attn_output", gated, x.width))


def mlp(layer: LayerReader, x: Value) -> Value:
    return x + post_norm(layer, "post_ffw_norm", gated_mlp(layer, layer.rms_norm("ffn_norm", x)))


def post_norm(layer: LayerReader, role: str, x: Value) -> Value:
    return RmsNorm(x, x.width, POST_NORM_EPS, layer.weight(role, x.width))


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    slides = [layer_type == "sliding_attention" for layer_type in config["layer_types"]]
    if [bool(base) for base in config["layer_rope_theta"]] != slides:
        raise unsupported("NoPE in other layers than the global ones")
    if config["post_norm_eps"] != POST_NORM_EPS:
        raise unsupported(f"post_norm_eps = {config['post_norm_eps']!r}")
    shapes.metadata["logit_scale"] = float(config["output_multiplier"])
    shapes.metadata["final_logit_softcapping"] = float(config["final_logit_softcapping"])


def convert_tensor(role: str, values: Floats, shapes: ShapesConfig) -> Floats:
    is_zero_centred = role in ("attn_norm", "post_attention_norm", *SANDWICH_NORMS)
    return values + 1 if is_zero_centred else interleave_rope_pairs(role, values, shapes)


def qk_norm_weights(config: Mapping[str, Any]) -> dict[str, Floats]:
    """A checkpoint's QK-norm has no weights, and a factor for the queries follows it."""
    return {
        f"blk.{layer}.attn_{part}_norm.weight": np.full(config["head_dim"], factor, np.float32)
        for layer in range(config["num_hidden_layers"])
        for part, factor in (("q", config["qk_scale_factor"]), ("k", 1))
    }


FAMILY = Family(
    "muse-glimmer",
    network,
    Checkpoint(
        "muse_glimmer",
        convert_tensor,
        read_config,
        tensor_names={**SANDWICH_NORMS, "attn_gate": ("self_attn.gate_proj.weight",)},
        computed_tensors=qk_norm_weights,
        ignored_tensors=(r"vision_(adapter|projection)\.",),
    ),
    applied_settings=("attention.sliding_window",),
)
