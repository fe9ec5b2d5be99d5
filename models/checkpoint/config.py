"""A checkpoint's config.json, as luce's shapes."""

import json
from pathlib import Path
from typing import Any

from luce.conf.model_schema import ShapesConfig
from luce.errors import LuceError
from luce.models.families.parts import unsupported

FAMILIES = {"llama": "llama", "qwen3": "qwen3", "qwen3_5": "qwen35", "qwen3_5_text": "qwen35"}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON: {error}") from error


def read_config(folder: Path) -> dict[str, Any]:
    """The language model's settings, also when the checkpoint has a vision tower."""
    config = read_json(folder / "config.json")
    return {**config, **config.get("text_config", {})}


def shapes_of(config: dict[str, Any]) -> ShapesConfig:
    if config.get("model_type") not in FAMILIES:
        raise LuceError(f"unknown architecture {config.get('model_type')!r}; use a checkpoint of {', '.join(FAMILIES)}")
    rope = {**config, **(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    _require_plain(config, rope)
    heads = config["num_attention_heads"]
    shapes = ShapesConfig(
        family=FAMILIES[config["model_type"]],
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        ffn=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        vocab=config["vocab_size"],
        tied=bool(config.get("tie_word_embeddings")),
        context=config["max_position_embeddings"],
        eps=config["rms_norm_eps"],
        rope_base=rope.get("rope_theta", 1e4),
    )
    if shapes.family == "qwen35":
        kinds = config.get("layer_types")
        interval = kinds.index("full_attention") + 1 if kinds else config.get("full_attention_interval", 4)
        shapes.attention_interval = interval
        shapes.rope_dims = int(shapes.head_dim * rope.get("partial_rotary_factor", 0.25))
        shapes.key_heads = config["linear_num_key_heads"]
        shapes.value_heads = config["linear_num_value_heads"]
        shapes.state_dim = config["linear_key_head_dim"]
        shapes.conv_taps = config["linear_conv_kernel_dim"]
    return shapes


def _require_plain(config: dict[str, Any], rope: dict[str, Any]) -> None:
    if config.get("quantization_config"):
        raise LuceError("the checkpoint is already quantized; use its float original, or a GGUF file")
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise unsupported(f"RoPE scaling ({scaling!r})")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise unsupported(f"the activation {activation!r}")
    if config.get("use_sliding_window"):
        raise unsupported("sliding-window attention")
