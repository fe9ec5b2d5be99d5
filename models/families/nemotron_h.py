"""Nemotron-H: each layer is a single sublayer, which is Mamba-2, attention with no position embedding, or an FFN.

The FFNs have no gate, and their activation is the squared ReLU.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from luce.conf.schema.model import ShapesConfig
from luce.models.families.llama import interleave_rope_pairs
from luce.models.graph import Value
from luce.models.modeling.attention import attention_shape, project_qkv
from luce.models.modeling.decoder import decoder
from luce.models.modeling.family import Checkpoint, Family, Floats
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, inconsistent, unsupported
from luce.models.network import Network
from luce.models.ops.attention import Attention
from luce.models.ops.columns import split
from luce.models.ops.elementwise import squared_relu
from luce.models.ops.mamba import Mamba2

Mixer = Callable[[LayerReader, Value], Value]


def network(model: ModelReader, ffn: Mixer | None = None) -> Network:
    return decoder(model, [partial(sublayer, ffn=ffn or mlp)])


def sublayer(layer: LayerReader, x: Value, ffn: Mixer) -> Value:
    if layer.count("feed_forward_length", minimum=0):
        mixer = ffn
    else:
        mixer = attention if layer.count("attention.head_count_kv", minimum=0) else mamba
    return x + mixer(layer, layer.rms_norm("attn_norm", x))


def attention(layer: LayerReader, x: Value) -> Value:
    """The file's RoPE keys mean nothing."""
    shape = attention_shape(layer, has_rope=False)
    q, k, v = project_qkv(layer, x, shape)
    return layer.linear("attn_output", Attention(q, k, v, shape.head_dim), x.width)


def mamba(layer: LayerReader, x: Value) -> Value:
    model = layer.model
    size, heads = model.count("ssm.inner_size"), model.count("ssm.time_step_rank")
    groups, state_size = model.count("ssm.group_count"), model.count("ssm.state_size")
    if size % heads or heads % groups:
        raise inconsistent(f"{size} Mamba-2 channels cannot make {heads} heads in {groups} groups")
    channels = size + 2 * groups * state_size
    z, xbc, dt = split(layer.linear("ssm_in", x, size + channels + heads), [size, channels, heads])
    mixed = Mamba2(
        xbc,
        z,
        dt,
        groups,
        state_size,
        conv_weight=layer.weight("ssm_conv1d", channels, model.count("ssm.conv_kernel", minimum=2)),
        conv_bias=layer.tensor("ssm_conv1d.bias", channels),
        decay=layer.tensor("ssm_a", heads, 1),
        skip=layer.tensor("ssm_d", heads, 1),
        dt_bias=layer.tensor("ssm_dt.bias", heads),
        norm_weight=layer.weight("ssm_norm", groups, size // groups),
        eps=model.eps,
    )
    return layer.linear("ssm_out", mixed, x.width)


def mlp(layer: LayerReader, x: Value, size: int | None = None, suffix: str = "") -> Value:
    up = layer.linear(f"ffn_up{suffix}", x, size or layer.count("feed_forward_length"))
    return layer.linear(f"ffn_down{suffix}", squared_relu(up), x.width)


# The letters of `hybrid_override_pattern`, by the names that `layers_block_type` has had for them.
LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
# GGUF has no key for another value of these.
APPLIED = {
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "use_conv_bias": True,
    **dict.fromkeys(("use_bias", "mlp_bias", "attention_bias"), False),
}


def complete_config(config: dict[str, Any]) -> dict[str, Any]:
    pattern = "".join(LETTERS[kind] for kind in config.get("layers_block_type", ()))
    pattern = pattern or config["hybrid_override_pattern"]
    usual = {"num_hidden_layers": len(pattern), "rms_norm_eps": config["layer_norm_epsilon"]}
    head_dim = config.get("head_dim", config.get("attention_head_dim"))
    return config | usual | {"hybrid_override_pattern": pattern, "head_dim": head_dim}


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    """A checkpoint with experts has the same `model_type`, but becomes a file of nemotron_h_moe."""
    pattern = config["hybrid_override_pattern"]
    for key, applied in APPLIED.items():
        if config.get(key, applied) != applied:
            raise unsupported(f"{key} = {config[key]!r}")
    low, high = config.get("time_step_limit", (0, np.inf))
    if low > 0 or high not in (np.inf, {"__float__": "Infinity"}):
        raise unsupported("a limit on Mamba-2's time step (time_step_limit)")
    if not (set(pattern) <= set("M*-") or set(pattern) <= set("M*E")):
        raise unsupported(f"the layer pattern {pattern!r}")
    shapes.metadata = {}  # transformers also writes its default expert settings for a dense model.
    if "E" in pattern:
        shapes.family, shapes.ffn = "nemotron_h_moe", config["moe_intermediate_size"]
        shapes.metadata = {
            "expert_count": config["n_routed_experts"],
            "expert_used_count": config["num_experts_per_tok"],
            "expert_group_count": config.get("n_group", 1),
            "expert_feed_forward_length": shapes.ffn,
            "expert_shared_feed_forward_length": config["moe_shared_expert_intermediate_size"],
            "expert_weights_norm": config.get("norm_topk_prob", True),
            "expert_weights_scale": float(config.get("routed_scaling_factor", 1)),
            "moe_latent_size": config.get("moe_latent_size"),
        }
    shapes.metadata |= {
        "feed_forward_length": [shapes.ffn * (letter in "-E") for letter in pattern],
        "attention.head_count_kv": [shapes.kv_heads * (letter == "*") for letter in pattern],
        "attention.layer_norm_epsilon": float(shapes.eps),
        "ssm.inner_size": config["mamba_num_heads"] * config["mamba_head_dim"],
        "ssm.time_step_rank": config["mamba_num_heads"],
        "ssm.group_count": config.get("mamba_n_groups") or config["n_groups"],
        "ssm.state_size": config["ssm_state_size"],
        "ssm.conv_kernel": config.get("mamba_d_conv") or config["conv_kernel"],
    }


def convert_tensor(role: str, values: Floats, shapes: ShapesConfig) -> Floats:
    if role == "ssm_a":
        return -np.exp(values, dtype=np.float64).astype(np.float32)
    # Without RoPE this order changes no score, but it is the one that llama.cpp writes.
    return interleave_rope_pairs(role, values, shapes)


TENSOR_NAMES = {
    "token_embd": "embeddings.weight",
    "output_norm": "norm_f.weight",
    "attn_norm": "norm.weight",
    **{f"attn_{part}": f"mixer.{part}_proj.weight" for part in "qkv"},
    "attn_output": "mixer.o_proj.weight",
    "ssm_in": "mixer.in_proj.weight",
    "ssm_conv1d": "mixer.conv1d.weight",
    "ssm_conv1d.bias": "mixer.conv1d.bias",
    "ssm_a": "mixer.A_log",
    "ssm_d": "mixer.D",
    "ssm_dt.bias": "mixer.dt_bias",
    "ssm_norm": "mixer.norm.weight",
    "ssm_out": "mixer.out_proj.weight",
    "ffn_gate_inp": "mixer.gate.weight",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    **{
        f"ffn_{part}{suffix}": f"mixer.{block}{part}_proj.weight"
        for part in ("up", "down")
        for suffix, block in (("", ""), ("_shexp", "shared_experts."), ("_exps", "experts.{}."))
    },
}
FAMILY = Family(
    "nemotron_h",
    network,
    Checkpoint(
        "nemotron_h",
        convert_tensor,
        read_config,
        config_defaults={"layer_norm_epsilon": 1e-5},
        tensor_names={role: (name,) for role, name in TENSOR_NAMES.items()},
        complete_config=complete_config,
    ),
)
