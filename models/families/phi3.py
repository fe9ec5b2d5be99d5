"""Phi-4 and Phi-4-mini: a plain decoder whose files merge the q, k and v matrices, and the gate and up matrices.

Phi-4-mini rotates only a part of each head, and extends its context with LongRoPE.
"""

from collections.abc import Mapping
from math import log, sqrt
from typing import Any

import numpy as np

from luce.conf.schema.model import ShapesConfig
from luce.models.graph import Value
from luce.models.modeling.attention import apply_rope, attention_shape, project_qkv
from luce.models.modeling.decoder import decoder
from luce.models.modeling.family import Checkpoint, Family, Floats
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, unsupported
from luce.models.network import Network
from luce.models.ops.attention import Attention, Yarn
from luce.models.ops.columns import split
from luce.models.ops.elementwise import silu
from luce.models.tensor import Tensor


def network(model: ModelReader) -> Network:
    if 0 < model.count("attention.sliding_window", default=0, minimum=0) < model.count("context_length"):
        raise unsupported("sliding-window attention")
    return decoder(model, [attention, mlp])


def attention(layer: LayerReader, x: Value) -> Value:
    shape = attention_shape(layer)
    q, k, v = project_qkv(layer, layer.rms_norm("attn_norm", x), shape, usually_merged=True)
    magnitude = layer.model.real("rope.scaling.attn_factor", minimum=1e-3, maximum=1e3, default=1.0)
    factors = longrope_factors(layer.model, shape.rope_dims)
    q, k = apply_rope(q, k, shape, yarn=Yarn(magnitude=magnitude), frequency_factors=factors)
    return x + layer.linear("attn_output", Attention(q, k, v, shape.head_dim), x.width)


def mlp(layer: LayerReader, x: Value) -> Value:
    size = layer.count("feed_forward_length")
    gate_up = layer.linear("ffn_up", layer.rms_norm("ffn_norm", x), 2 * size)
    gate, up = split(gate_up, [size, size])
    return x + layer.linear("ffn_down", silu(gate) * up, x.width)


def longrope_factors(model: ModelReader, rope_dims: int) -> Tensor | None:
    """A model with an extended context uses its long factors at every position.

    transformers starts with the short factors, and recomputes the KV cache when a text outgrows the original context.
    Then a token's logits would depend on the tokens after it, and no prefix could be cached.
    """
    if not model.has("rope_factors_long.weight", usually=bool(model.setting("rope.frequency_factors", False))):
        return None
    short, long = (model.tensor(f"rope_factors_{kind}.weight", rope_dims // 2) for kind in ("short", "long"))
    return long if model.count("context_length") > model.count("rope.scaling.original_context_length") else short


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    if "sliding_window" in config:
        shapes.metadata["attention.sliding_window"] = int(config["sliding_window"])
    if config["rope_type"] == "longrope":
        original = config["original_max_position_embeddings"]
        factor = max(config.get("factor", shapes.context / original), 1)
        magnitude = config.get("attention_factor", sqrt(1 + log(factor) / log(original)))
        shapes.metadata["rope.frequency_factors"] = True
        shapes.metadata["rope.scaling.original_context_length"] = original
        shapes.metadata["rope.scaling.attn_factor"] = float(magnitude)


def longrope_tensors(config: Mapping[str, Any]) -> dict[str, Floats]:
    kinds = ("short", "long") if config["rope_type"] == "longrope" else ()
    return {f"rope_factors_{kind}.weight": np.array(config[f"{kind}_factor"], np.float32) for kind in kinds}


FAMILY = Family(
    "phi3",
    network,
    Checkpoint(
        "phi3",
        read_config=read_config,
        tensor_names={"attn_qkv": ("self_attn.qkv_proj.weight",), "ffn_up": ("mlp.gate_up_proj.weight",)},
        computed_tensors=longrope_tensors,
        rope_types=("longrope",),
    ),
    applied_settings=("attention.sliding_window", "rope.scaling.attn_factor"),
)
