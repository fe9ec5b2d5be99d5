"""GLM-4.7-Flash: multi-head latent attention (MLA), and sigmoid routing beside a shared expert.

Attention is in the absorbed form. The up-projection `attn_k_b` is applied to each query, and `attn_v_b` to each output.
So the cache holds only a token's latent and its RoPE key, which all heads share.
"""

from collections.abc import Mapping
from typing import Any

from luce.conf.schema.model import ShapesConfig
from luce.models.families import laguna
from luce.models.graph import Value
from luce.models.modeling.decoder import decoder, with_mtp
from luce.models.modeling.family import Checkpoint, Family, Floats, StoredPart
from luce.models.modeling.ffn import SIGMOID
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, inconsistent, unsupported
from luce.models.network import Network
from luce.models.ops.attention import Rope, RopeConfig
from luce.models.ops.columns import split
from luce.models.ops.latent_attention import LatentAttention
from luce.models.ops.linear import BatchedLinear
from luce.models.ops.norms import RmsNorm
from luce.models.tensor import Tensor

# transformers gives the norms of the two latents this epsilon, and llama.cpp gives them the model's.
LATENT_EPS = 1e-6
# The first files of GLM-4.7-Flash name no gating function. In any other file, that means a softmax.
GLM_VOCAB = 154880


def network(model: ModelReader) -> Network:
    if model.setting("expert_gating_func", SIGMOID if model.vocab == GLM_VOCAB else 1) != SIGMOID:
        raise unsupported("softmax routing, as in DeepSeek-V2")
    if not model.setting("expert_weights_norm", False):
        raise unsupported("routing weights that are not normalized")
    if not model.setting("attention.q_lora_rank", 0):
        raise unsupported("queries with no latent (no q_lora_rank)")
    if not model.setting("attention.key_length_mla", 0):
        raise unsupported("one matrix attn_kv_b in place of attn_k_b and attn_v_b, as old converters wrote it")
    model.require("attention.temperature_scale", 0)
    return with_mtp(decoder(model, [attention, feed_forward]), model, [attention, feed_forward])


def attention(layer: LayerReader, x: Value) -> Value:
    model, heads = layer.model, layer.count("attention.head_count")
    rank, rope_dims = model.count("attention.kv_lora_rank"), model.count("rope.dimension_count")
    key_dim, value_dim = model.count("attention.key_length_mla"), model.count("attention.value_length_mla")
    if rope_dims % 2 or rope_dims >= key_dim:
        raise inconsistent(f"RoPE cannot rotate {rope_dims} dimensions of a head of {key_dim}")
    rope = RopeConfig(model.real("rope.freq_base", minimum=1.0, maximum=1e12, default=1e4), rope_dims, interleaved=True)

    def latent_norm(role: str, latent: Value) -> Value:
        return RmsNorm(latent, latent.width, LATENT_EPS, layer.weight(role, latent.width))

    normed = layer.rms_norm("attn_norm", x)
    q_latent = latent_norm("attn_q_a_norm", layer.linear("attn_q_a", normed, model.count("attention.q_lora_rank")))
    q, q_rope = split(layer.linear("attn_q_b", q_latent, heads * key_dim), [key_dim - rope_dims, rope_dims])
    latent, k_rope = split(layer.linear("attn_kv_a_mqa", normed, rank + rope_dims), [rank, rope_dims])
    attended = LatentAttention(
        q=BatchedLinear(q, layer.weight("attn_k_b", heads, rank, key_dim - rope_dims)),
        q_rope=Rope(q_rope, rope_dims, rope),
        latent=latent_norm("attn_kv_a_norm", latent),
        k_rope=Rope(k_rope, rope_dims, rope),
        softmax_scale=key_dim**-0.5,
    )
    values = BatchedLinear(attended, layer.weight("attn_v_b", heads, value_dim, rank))
    return x + layer.linear("attn_output", values, x.width)


def feed_forward(layer: LayerReader, x: Value) -> Value:
    shared_size = layer.model.count("expert_shared_count") * layer.count("expert_feed_forward_length")
    return laguna.feed_forward(layer, x, shared_size)


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    if not config["rope_interleave"]:
        raise unsupported("RoPE pairs that are not adjacent (rope_interleave = false)")
    rank, rope_dims = config["kv_lora_rank"], config["qk_rope_head_dim"]
    shapes.kv_heads, shapes.head_dim, shapes.rope_dims = 1, rank + rope_dims, rope_dims
    shapes.mtp = bool(config.get("num_nextn_predict_layers"))
    shapes.metadata |= {
        "attention.q_lora_rank": config.get("q_lora_rank", 0),
        "attention.kv_lora_rank": rank,
        "attention.value_length": rank,
        "attention.key_length_mla": config["qk_nope_head_dim"] + rope_dims,
        "attention.value_length_mla": config["v_head_dim"],
        "leading_dense_block_count": 1,
        "expert_count": config["n_routed_experts"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_group_count": config.get("n_group", 1),
        "expert_weights_scale": float(config["routed_scaling_factor"]),
    }
    laguna.read_config(config, shapes)
    shapes.metadata["expert_weights_norm"] = bool(config["norm_topk_prob"])


def find_up_projections(role: str, tensor: Tensor, shapes: ShapesConfig) -> StoredPart | None:
    """A checkpoint's `kv_b_proj` has each head's rows for keys, which GGUF transposes, and then those for values."""
    if role not in ("attn_k_b", "attn_v_b"):
        return None
    rank, value_dim = shapes.metadata["attention.kv_lora_rank"], shapes.metadata["attention.value_length_mla"]
    head_rows = shapes.metadata["attention.key_length_mla"] - shapes.rope_dims + value_dim

    def extract(values: Floats) -> Floats:
        heads = values.reshape(shapes.heads, head_rows, rank)
        return heads[:, -value_dim:] if role == "attn_v_b" else heads[:, :-value_dim].swapaxes(1, 2)

    return StoredPart("self_attn.kv_b_proj.weight", (shapes.heads * head_rows, rank), extract)


FAMILY = Family(
    "deepseek2",
    network,
    Checkpoint(
        "glm4_moe_lite",
        read_config=read_config,
        config_defaults={"rope_interleave": True, "norm_topk_prob": True},
        tensor_names={
            "attn_q_a": ("self_attn.q_a_proj.weight",),
            "attn_q_a_norm": ("self_attn.q_a_layernorm.weight",),
            "attn_q_b": ("self_attn.q_b_proj.weight",),
            "attn_kv_a_mqa": ("self_attn.kv_a_proj_with_mqa.weight",),
            "attn_kv_a_norm": ("self_attn.kv_a_layernorm.weight",),
            "exp_probs_b.bias": ("mlp.gate.e_score_correction_bias",),
            **{f"nextn.{role}": (f"{role}.weight",) for role in ("enorm", "hnorm", "eh_proj")},
            "nextn.shared_head_norm": ("shared_head.norm.weight",),
        },
        # The MTP block shares the model's embedding and LM head, of which a checkpoint holds copies.
        ignored_tensors=(r"layers\.\d+\.(embed_tokens|shared_head\.head)\.weight",),
        find_part=find_up_projections,
    ),
    applied_settings=("expert_count",),
    limits={
        "attention.q_lora_rank": 2**16,
        "attention.kv_lora_rank": 512,
        "attention.key_length_mla": 512,
        "attention.value_length_mla": 512,
        "leading_dense_block_count": 512,
        "expert_shared_count": 32,
    },
)
