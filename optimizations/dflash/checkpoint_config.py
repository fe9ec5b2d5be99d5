"""Converts a drafter's config.json to GGUF metadata, under the keys that llama.cpp uses."""

from collections.abc import Mapping
from typing import Any

from luce.models.checkpoint.config import YARN_KEYS, without_nulls
from luce.optimizations.dflash.reading import unsupported
from luce.optimizations.dflash.shapes import ARCHITECTURE, MASK_TOKEN, MAX_LAYERS, TARGET_LAYERS

# For each GGUF key, the keys of config.json that may hold its value. The first one that is present wins.
KEYS = {
    "block_count": ("num_hidden_layers",),
    "context_length": ("max_position_embeddings",),
    "embedding_length": ("hidden_size",),
    "feed_forward_length": ("intermediate_size",),
    "vocab_size": ("vocab_size",),
    "attention.head_count": ("num_attention_heads",),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.causal": ("is_causal", "causal"),
    "block_size": ("block_size",),
    "sample_from_anchor": ("sample_from_anchor",),
    **{key: (key,) for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")},
    "hidden_activation": ("hidden_act",),
    "dspark.markov_type": ("markov_head_type",),
}
FLOAT_KEYS = {
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "rope.freq_base": ("rope_theta",),
    "embedding_scale": ("input_embedding_scale",),
    "logit_scale": ("output_multiplier",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "attention.value_scale": ("attention_value_scale",),
}
# GGUF has no key for these settings, so only the values that have no effect are accepted.
NEUTRAL = {"partial_rotary_factor": 1, "rope_is_neox_style": True, "mscale_all_dim": 0}


def metadata_of(nested: dict[str, Any], *, dspark: bool) -> dict[str, Any]:
    config = _flattened(nested)
    for key, neutral in NEUTRAL.items():
        if config.get(key, neutral) != neutral:
            raise unsupported(f"{key} = {config[key]!r:.40}")
    settings = _picked(config, KEYS) | {key: float(value) for key, value in _picked(config, FLOAT_KEYS).items()}
    if config["rope_type"] == "yarn":
        settings |= {name: kind(config[key]) for key, (name, kind) in YARN_KEYS.items() if key in config}
    elif config["rope_type"] != "default":
        raise unsupported(f"rope_type = {config['rope_type']!r:.40}")
    settings["attention.key_length"] = settings["attention.value_length"] = config.get("head_dim") or (
        config["hidden_size"] // config["num_attention_heads"]
    )
    # llama.cpp and speculators list the layers whose inputs are the features. z-lab lists those whose outputs are.
    if "aux_hidden_state_layer_ids" in config:
        settings["target_layers"] = list(config["aux_hidden_state_layer_ids"])
    elif "target_layer_ids" in config:
        settings["target_layers"] = [layer + 1 for layer in config["target_layer_ids"]]
    from_speculators = "aux_hidden_state_layer_ids" in config or "transformer_layer_config" in config
    settings.setdefault("sample_from_anchor", dspark and not from_speculators)
    if config.get("model_type") == "muse_glimmer_assistant":  # Its sliding layers are bidirectional too.
        settings.setdefault("attention.causal", False)
    metadata = {f"{ARCHITECTURE}.{key}": value for key, value in (settings | _window(config)).items()}
    metadata |= _picked(config, {MASK_TOKEN: ("mask_token_id",), TARGET_LAYERS: ("num_target_layers",)})
    for key, value in metadata.items():
        if not all(_is_storable(item) for item in (value if isinstance(value, list) else [value])):
            raise ValueError(f"config.json has {value!r:.40} for {key}")
    return metadata


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """Merges the nested sections into the top level, where their values win. A null counts as absent."""
    flat = without_nulls(config)
    for section in ("transformer_layer_config", "dflash_config", "rope_scaling", "rope_parameters"):
        flat |= without_nulls(flat.get(section, {}))
    return {"rope_type": flat.get("rope_scaling", {}).get("type", "default")} | flat


def _picked(config: dict[str, Any], keys: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    return {key: config[name] for key, names in keys.items() for name in reversed(names) if name in config}


def _window(config: dict[str, Any]) -> dict[str, Any]:
    pattern = [kind == "sliding_attention" for kind in config.get("layer_types", [])]
    if config.get("use_swa") or (not pattern and config.get("use_sliding_window")):
        pattern = [True] * min(config["num_hidden_layers"], MAX_LAYERS)
    if not any(pattern):
        return {}
    window = config.get("swa_window_size") or config["sliding_window"]
    return {"attention.sliding_window": window, "attention.sliding_window_pattern": pattern}


def _is_storable(value: object) -> bool:
    """Returns whether the value can be stored as a GGUF scalar or string."""
    if isinstance(value, int | float):
        return abs(value) < (2**31 if isinstance(value, int) else 1e38)
    return isinstance(value, str) and value != ""
