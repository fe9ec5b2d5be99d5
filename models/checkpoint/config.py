"""Reads a checkpoint's config.json as luce's shapes. The keys here mean the same in every family that has them."""

import json
from math import pi
from pathlib import Path
from typing import Any

import numpy as np

from luce.conf.schema.model import ShapesConfig
from luce.errors import LuceError
from luce.models.families import registry
from luce.models.modeling.family import Checkpoint, Floats
from luce.models.modeling.reader import unsupported

Json = dict[str, Any]

# config.json's key, GGUF's key, and the type that GGUF gives the value.
KEYS: dict[str, tuple[str, type]] = {
    "num_attention_heads_per_layer": ("attention.head_count", list),
    "num_experts": ("expert_count", int),
    "num_local_experts": ("expert_count", int),
    "num_experts_per_tok": ("expert_used_count", int),
    "top_k_experts": ("expert_used_count", int),
    "moe_intermediate_size": ("expert_feed_forward_length", int),
    "expert_intermediate_size": ("expert_feed_forward_length", int),
    "shared_expert_intermediate_size": ("expert_shared_feed_forward_length", int),
    "moe_routed_scaling_factor": ("expert_weights_scale", float),
}
YARN_KEYS: dict[str, tuple[str, type]] = {
    "rope_type": ("rope.scaling.type", str),
    "factor": ("rope.scaling.factor", float),
    "original_max_position_embeddings": ("rope.scaling.original_context_length", int),
    "beta_fast": ("rope.scaling.yarn_beta_fast", float),
    "beta_slow": ("rope.scaling.yarn_beta_slow", float),
    "truncate": ("rope.scaling.yarn_truncate", bool),
    "attention_factor": ("rope.scaling.yarn_attn_factor", float),
}
# Settings for which GGUF has no key, and the values at which they change nothing for text.
NEUTRAL = {
    "use_sliding_window": (False,),
    "use_bidirectional_attention": ("vision", False),
    "is_causal": (True,),
    "attn_logit_softcapping": (0,),
    "moe_router_logit_softcapping": (0,),
    "moe_apply_router_weight_on_input": (False,),
}
FULL, SLIDING = "full_attention", "sliding_attention"
# A frequency factor so large that its pair never rotates.
_NO_ROTATION = 1e30


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON: {error}") from error


def read_config(folder: Path) -> tuple[Json, Checkpoint]:
    """Returns the language model's settings, also when the checkpoint has a vision tower, and its family's format."""
    whole = read_json(folder / "config.json")
    config = without_nulls(whole) | without_nulls(whole.get("text_config", {}))
    _, checkpoint = _find_family(config.get("model_type"))
    if quant_method(config) not in checkpoint.quant_methods:
        require_unquantized(config)
    for key in ("hidden_act", "hidden_activation"):
        if key in config and config[key] not in checkpoint.activations:
            raise unsupported(f"the activation {config[key]!r}")
    for key, neutral in NEUTRAL.items():
        if key in config and config[key] not in neutral:
            raise unsupported(f"{key} = {config[key]!r}")
    return checkpoint.complete_config({**checkpoint.config_defaults, **config}), checkpoint


def _find_family(model_type: object) -> tuple[str, Checkpoint]:
    known = {
        name: (family.architecture, family.checkpoint)
        for family in registry().values()
        if family.checkpoint
        for name in (family.checkpoint.model_type, *family.checkpoint.other_model_types)
    }
    if (name := str(model_type).removesuffix("_text")) not in known:
        raise LuceError(f"unknown architecture {model_type!r}; use a checkpoint of {', '.join(known)}")
    return known[name]


def quant_method(config: Json) -> object:
    return (config.get("quantization_config") or {}).get("quant_method")


def has_mxfp4_experts(config: Json) -> bool:
    """DeepSeek's FP8 checkpoints say so in a key of their own, which transformers moves into the quantization's."""
    expert_type = (config | (config.get("quantization_config") or {})).get("expert_dtype")
    return quant_method(config) == "mxfp4" or (quant_method(config) == "fp8" and expert_type == "fp4")


def require_unquantized(config: Json) -> None:
    if config.get("quantization_config"):
        raise LuceError("the checkpoint is already quantized; use its float original, or a GGUF file")


def shapes_of(config: Json, checkpoint: Checkpoint) -> ShapesConfig:
    full = _layer_config(config, FULL)
    if full["rope_type"] not in ("default", "linear", "yarn", "proportional", "llama3", *checkpoint.rope_types):
        raise unsupported(f"RoPE scaling ({full['rope_type']!r})")
    architecture, _ = _find_family(checkpoint.model_type)
    shapes = ShapesConfig(
        family=architecture,
        layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        ffn=config.get("intermediate_size", 0),
        heads=config["num_attention_heads"],
        kv_heads=full["num_key_value_heads"],
        head_dim=full["head_dim"],
        vocab=config["vocab_size"],
        tied=bool(config.get("tie_word_embeddings")),
        context=config["max_position_embeddings"],
        eps=config["rms_norm_eps"],
        rope_base=full["rope_theta"],
        rope_dims=None if full["rope_type"] == "proportional" else _rope_dims(full),
        metadata=_gguf_keys(config, KEYS) | _sliding_window_keys(config, full),
    )
    if full["rope_type"] in ("linear", "yarn"):
        shapes.metadata |= _gguf_keys(full, YARN_KEYS)
    if full["rope_type"] == "llama3":
        shapes.metadata["rope.frequency_factors"] = True
    checkpoint.read_config(full, shapes)
    return shapes


def computed_tensors(config: Json, checkpoint: Checkpoint | None = None) -> dict[str, Floats]:
    """Computes what a GGUF file holds as a tensor, and a checkpoint only as settings."""
    full = _layer_config(config, FULL)
    return {**_frequency_factors(full), **(checkpoint.computed_tensors(full) if checkpoint else {})}


def _frequency_factors(full: Json) -> dict[str, Floats]:
    if full["rope_type"] == "proportional":
        rotates = np.arange(full["head_dim"] // 2) < _rope_dims(full) // 2
        return {"rope_freqs.weight": np.where(rotates, full.get("factor", 1), _NO_ROTATION).astype(np.float32)}
    if full["rope_type"] == "llama3":
        return {"rope_freqs.weight": _llama3_frequency_factors(full)}
    return {}


def _llama3_frequency_factors(rope: Json) -> Floats:
    """Pairs that rotate often within the original context keep their frequency, and slow ones are divided by `factor`.

    The frequencies of the pairs between are interpolated linearly in their number of rotations.
    """
    dims = _rope_dims(rope)
    frequencies = float(rope["rope_theta"]) ** (-np.arange(0, dims, 2) / dims)
    rotations = rope["original_max_position_embeddings"] * frequencies / (2 * pi)
    kept = np.interp(rotations, (rope["low_freq_factor"], rope["high_freq_factor"]), (1 / rope["factor"], 1))
    return np.asarray(1 / kept, np.float32)


def _layer_config(config: Json, layer_type: str) -> Json:
    """Returns the settings of one type of layer, with those of its RoPE among them."""
    heads = config["num_attention_heads"]
    rope = config.get("rope_parameters", {})
    own = {"num_key_value_heads": heads, "rope_theta": 1e4, "rope_type": "default"} | config
    for section in (rope.get(layer_type, rope), config.get("rope_scaling", {})):
        own |= without_nulls({"rope_type": section.get("type")}) | without_nulls(section)
    if layer_type == FULL:  # Checkpoints that predate transformers' `per_layer_config` use these keys.
        own["head_dim"] = config.get("global_head_dim", config.get("head_dim"))
        own["num_key_value_heads"] = config.get("num_global_key_value_heads", own["num_key_value_heads"])
    for layer, overrides in config.get("per_layer_config", {}).items():
        if config["layer_types"][int(layer)] == layer_type:
            own |= overrides
    own["head_dim"] = own.get("head_dim") or config["hidden_size"] // heads
    return own


def _sliding_window_keys(config: Json, full: Json) -> Json:
    pattern = [layer_type == SLIDING for layer_type in config.get("layer_types", [])]
    if not any(pattern):
        return {}
    sliding = _layer_config(config, SLIDING)
    if sliding["rope_type"] != "default":
        raise unsupported(f"RoPE scaling ({sliding['rope_type']!r}) in its sliding layers")
    return {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": pattern,
        "attention.head_count_kv": [(sliding if slides else full)["num_key_value_heads"] for slides in pattern],
        "attention.key_length_swa": sliding["head_dim"],
        "attention.value_length_swa": sliding["head_dim"],
        "rope.freq_base_swa": float(sliding["rope_theta"]),
        "rope.dimension_count_swa": _rope_dims(sliding),
    }


def _rope_dims(layer: Json) -> int:
    return int(layer["head_dim"] * layer.get("partial_rotary_factor", 1))


def _gguf_keys(config: Json, keys: dict[str, tuple[str, type]]) -> Json:
    return {name: kind(config[key]) for key, (name, kind) in keys.items() if key in config}


def without_nulls(section: Json) -> Json:
    return {key: value for key, value in section.items() if value is not None}
