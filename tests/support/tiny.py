"""Small random models of each family."""

import hashlib
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from gguf import GGMLQuantizationType

from luce.conf.schema.model import ShapesConfig
from luce.models.gguf.file import ModelFile
from luce.models.gguf.quant_mix import retype
from luce.models.sources.shapes import float_header
from luce.models.sources.synthetic import write_synthetic

FLOAT_TYPES = ("F32", "F16", "BF16")
BLOCK_32_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4")
BLOCK_256_TYPES = ("Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q2_K", "Q3_K", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
ALL_TYPES = (*FLOAT_TYPES, *BLOCK_32_TYPES, *BLOCK_256_TYPES, "IQ1_S", "IQ1_M", "NVFP4")

_COMMON = ShapesConfig(layers=2, hidden_size=256, ffn=512, heads=4, kv_heads=2, head_dim=64, vocab=608, context=4096)
_EXPERTS = {"expert_count": 6, "expert_used_count": 2, "expert_feed_forward_length": 256}
_SHARED_EXPERT = {**_EXPERTS, "expert_shared_feed_forward_length": 256}
_GEMMA4 = {
    "final_logit_softcapping": 30.0,
    "embedding_length_per_layer_input": 0,
    "attention": {
        "sliding_window": 24,
        "sliding_window_pattern": [True, False],
        "key_length_swa": 64,
        "value_length_swa": 64,
    },
    "rope": {"dimension_count_swa": 64},
}
_LAGUNA = {
    "leading_dense_block_count": 1,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "attention": {"sliding_window": 24},
    "rope": {"scaling": {"type": "yarn", "factor": 8.0, "original_context_length": 512}},
}
_GPT_OSS = {
    "attention": {"sliding_window": 24},
    # llama.cpp always truncates the ramp.
    "rope": {"scaling": _LAGUNA["rope"]["scaling"] | {"yarn_truncate": True}},
}
_DEEPSEEK2 = {
    **{key: _LAGUNA[key] for key in ("leading_dense_block_count", "expert_gating_func", "expert_weights_norm")},
    "expert_shared_count": 1,
    "expert_weights_scale": 1.8,
    "attention": {"q_lora_rank": 256, "kv_lora_rank": 256, "value_length": 256},
    "attention.key_length_mla": 320,
    "attention.value_length_mla": 64,
}
_GEMMA4_E = {
    **_GEMMA4,
    "embedding_length_per_layer_input": 256,
    "attention": _GEMMA4["attention"] | {"shared_kv_layers": 1, "k_eq_v": False},
}
_GEMMA3 = {
    "attention": {"sliding_window": 24, "sliding_window_pattern": 2},
    "rope": {"scaling": {"type": "linear", "factor": 8.0}},
}
_GRANITE = {"embedding_scale": 6.0, "residual_scale": 0.4, "logit_scale": 1.5, "attention": {"scale": 0.1}}
_MISTRAL3 = {
    "attention": {"temperature_scale": 0.3},
    "rope": {"scaling": {"type": "yarn", "factor": 8.0, "original_context_length": 24, "yarn_log_multiplier": 1.0}},
}
_MUSE_GLIMMER = {"logit_scale": 0.75, "final_logit_softcapping": 20.0, "attention": _GEMMA3["attention"]}
SHAPES = {
    "llama": replace(_COMMON, family="llama", tied=True, eps=1e-5),
    "smollm3": replace(_COMMON, family="smollm3", layers=4, tied=True),
    "qwen2": replace(_COMMON, family="qwen2"),
    "qwen3moe": replace(_COMMON, family="qwen3moe", ffn=0, metadata=_EXPERTS),
    "deepseek2": replace(
        _COMMON, family="deepseek2", kv_heads=1, head_dim=320, rope_dims=64, metadata=_DEEPSEEK2 | _EXPERTS
    ),
    "gpt-oss": replace(_COMMON, family="gpt-oss", metadata=_GPT_OSS | _EXPERTS),
    "qwen3": replace(_COMMON, family="qwen3"),
    "phi3": replace(_COMMON, family="phi3"),
    "qwen35": replace(
        _COMMON, family="qwen35", rope_dims=32, attention_interval=2, key_heads=2, value_heads=4, ssm_head_dim=64
    ),
    "gemma4": replace(_COMMON, family="gemma4", tied=True, head_dim=128, metadata=_GEMMA4 | _EXPERTS),
    "gemma4-e": replace(_COMMON, family="gemma4", tied=True, head_dim=128, layers=3, ffn=256, metadata=_GEMMA4_E),
    "gemma3": replace(_COMMON, family="gemma3", tied=True, rope_base=1e6, metadata=_GEMMA3),
    "granite": replace(_COMMON, family="granite", metadata=_GRANITE),
    "mistral3": replace(_COMMON, family="mistral3", metadata=_MISTRAL3),
    "muse-glimmer": replace(_COMMON, family="muse-glimmer", metadata=_MUSE_GLIMMER),
    "laguna": replace(_COMMON, family="laguna", metadata=_LAGUNA | _SHARED_EXPERT),
}
SHAPES["qwen35moe"] = replace(SHAPES["qwen35"], family="qwen35moe", ffn=0, metadata=_SHARED_EXPERT)
SHAPES["qwen3next"] = replace(SHAPES["qwen35moe"], family="qwen3next")


def _nemotron_h(pattern, *, heads, head_dim, state_size):
    """`pattern` has M for Mamba-2, * for attention, - for an FFN, and + for an MTP block, which has both."""
    return {
        "feed_forward_length": [256 * (letter in "-+") for letter in pattern],
        "attention": {"head_count_kv": [2 * (letter in "*+") for letter in pattern], "layer_norm_epsilon": 1e-6},
        "ssm": {
            "inner_size": heads * head_dim,
            "time_step_rank": heads,
            "state_size": state_size,
            "group_count": 2,
            "conv_kernel": 4,
        },
    }


# The dense models' heads of 80 make groups that straddle the GPU's segments. The MoE models' groups are two segments.
SHAPES["nemotron_h"] = replace(
    _COMMON, family="nemotron_h", layers=3, metadata=_nemotron_h("M*-", heads=16, head_dim=80, state_size=64)
)
_NEMOTRON_H_MOE = _nemotron_h("M*-+", heads=16, head_dim=64, state_size=128) | {"expert_weights_norm": True}
SHAPES["nemotron_h_moe"] = replace(
    _COMMON, family="nemotron_h_moe", layers=3, metadata=_NEMOTRON_H_MOE | _SHARED_EXPERT
)
_LFM2 = {"attention": {"head_count_kv": [0, 2]}, "shortconv": {"l_cache": 3}}
_LFM2_MOE = _LFM2 | _EXPERTS | {"leading_dense_block_count": 1, "expert_gating_func": 2}
SHAPES["lfm2"] = replace(_COMMON, family="lfm2", tied=True, metadata=_LFM2)
SHAPES["lfm2moe"] = replace(SHAPES["lfm2"], family="lfm2moe", metadata=_LFM2_MOE)


def tiny_header(family, *, types="F16", **shapes):
    """`types` is one type, by name or as the enum, or several that the matrices take in turn, the embedding first.

    `shapes` overrides fields of ShapesConfig.
    """
    return with_types(replace(SHAPES[family], **shapes), types)


def with_types(shapes, types):
    kinds = [types] if isinstance(types, str | GGMLQuantizationType) else types
    turns = cycle(GGMLQuantizationType[kind] if isinstance(kind, str) else kind for kind in kinds)
    return retype(float_header(shapes), lambda matrix: next(turns))


def tiny_model(folder, family, *, types="F16", seed=0, **shapes):
    """Writes `tiny_header(...)` with random weights and the dummy tokenizer. Each model gets its own name."""
    return random_model(folder, tiny_header(family, types=types, **shapes), seed)


def with_early_layout(header):
    """Early files of qwen3next have one matrix, `ssm_in`, in place of `attn_qkv` and `attn_gate`."""
    tensors = dict(header.tensors)
    for name in [name for name in tensors if name.endswith("attn_gate.weight")]:
        gate, qkv = tensors.pop(name), tensors.pop(name.replace("attn_gate", "attn_qkv"))
        merged = replace(qkv, name=name.replace("attn_gate", "ssm_in"), shape=(qkv.outputs + gate.outputs, qkv.inputs))
        tensors[merged.name] = merged
    return replace(header, tensors=tensors)


def random_model(folder, header, seed=0):
    digest = hashlib.sha256(repr((header.metadata, header.tensors, seed)).encode()).hexdigest()
    path = Path(folder) / f"tiny-{header.architecture}-{digest[:8]}.gguf"
    write_synthetic(header, path, seed)
    return ModelFile(path)
