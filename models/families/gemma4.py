"""Gemma 4: sliding-window layers with a global layer after every few, and an RMSNorm on both sides of each sublayer.

The MoE models run a mixture of experts beside the dense MLP.
E2B and E4B add per-layer embeddings, and their last layers attend to the KV caches of earlier ones.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from luce.conf.schema.model import ShapesConfig
from luce.models.families.gemma3 import SANDWICH_NORMS
from luce.models.graph import Block, Value
from luce.models.modeling.attention import AttentionShape, apply_rope, attention_shape, project_qkv
from luce.models.modeling.decoder import decoder
from luce.models.modeling.family import Checkpoint, Family
from luce.models.modeling.ffn import experts_per_token, gated_mlp, routed_experts, router_logits
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, inconsistent
from luce.models.network import Network, PerLayerInput
from luce.models.ops.attention import Attention, StoredKv
from luce.models.ops.elementwise import LearnedScale, Scale, gelu_tanh
from luce.models.ops.linear import Embed, Linear
from luce.models.ops.moe import Route
from luce.models.ops.norms import RmsNorm


def network(model: ModelReader) -> Network:
    softcap = model.real("final_logit_softcapping", minimum=0.0, maximum=1e6, default=30.0)
    frame = partial(decoder, model, embedding_scale=model.hidden_size**0.5, logit_softcap=softcap)
    if not has_per_layer_input(model):
        return frame([attention, lambda layer, x: scale_output(layer, feed_forward(layer, x))])
    embedding = Block.trace(partial(per_layer_embedding, model), model.hidden_size)
    return replace(frame([attention, feed_forward, add_per_layer_input]), per_layer_embedding=embedding)


def has_per_layer_input(model: ModelReader) -> bool:
    """It marks E2B and E4B, which are also the models whose images are causal. No key of a GGUF records the mask."""
    return bool(model.count("embedding_length_per_layer_input", default=0, minimum=0))


def attention(layer: LayerReader, x: Value) -> Value:
    shape = attention_shape(layer, sliding=is_sliding(layer))
    normed = layer.rms_norm("attn_norm", x)
    reuses_kv = layer.index >= first_shared_layer(layer.model)
    q, k, v = (project_queries if reuses_kv else project_all)(layer, normed, shape)
    factors = None if shape.window else layer.model.tensor("rope_freqs.weight", shape.rope_dims // 2)
    q, rotated_k = apply_rope(layer.rms_norm("attn_q_norm", q, shape.head_dim), k, shape, frequency_factors=factors)
    attended = Attention(
        q,
        k if reuses_kv else rotated_k,
        v,
        shape.head_dim,
        scale=1.0,
        window=shape.window,
        shared_cache=shared_cache(layer, shape),
        shared_ring=True,
        bidirectional_images=bool(shape.window) and not has_per_layer_input(layer.model),
    )
    return x + layer.rms_norm("post_attention_norm", layer.linear("attn_output", attended, x.width))


def is_sliding(layer: LayerReader) -> bool:
    return bool(layer.model.setting("attention.sliding_window_pattern", layer=layer.index))


def project_all(layer: LayerReader, x: Value, shape: AttentionShape) -> tuple[Value, Value, Value]:
    usually_has_v = bool(shape.window or not layer.model.setting("attention.k_eq_v", True))
    if layer.has("attn_v", usually=usually_has_v) or layer.has("attn_qkv"):
        q, k, v = project_qkv(layer, x, shape)
    else:  # A global layer of the large models uses one projection for both its keys and its values.
        q, k = layer.linears(x, {"attn_q": shape.q_size, "attn_k": shape.kv_size}, merged="attn_qkv")
        v = k
    return q, layer.rms_norm("attn_k_norm", k, shape.head_dim), RmsNorm(v, shape.head_dim, layer.model.eps)


def project_queries(layer: LayerReader, x: Value, shape: AttentionShape) -> tuple[Value, Value, Value]:
    """The published files have weights for these layers' keys and values too, which nothing uses."""
    layer.ignore("attn_k", "attn_v", "attn_k_norm")
    q = project_qkv(layer, x, shape)[0] if layer.has("attn_qkv") else layer.linear("attn_q", x, shape.q_size)
    return q, StoredKv(shape.kv_size), StoredKv(shape.kv_size)


def first_shared_layer(model: ModelReader) -> int:
    return model.layers - model.count("attention.shared_kv_layers", default=0, minimum=0)


def shared_cache(layer: LayerReader, shape: AttentionShape) -> str | None:
    """The last layer of each kind that has keys of its own shares its cache with all later layers of that kind."""
    model, sliding = layer.model, is_sliding(layer)
    if first_shared_layer(model) == model.layers:
        return None
    candidates = (LayerReader(model, index) for index in reversed(range(first_shared_layer(model))))
    owner = next((each for each in candidates if is_sliding(each) == sliding), None)
    if owner and layer.index < owner.index:
        return None
    if not owner or attention_shape(owner, sliding=sliding).kv_heads != shape.kv_heads:
        raise inconsistent(f"no earlier layer has the keys that layer {layer.index} shares")
    return f"kv of layer {owner.index}"


def feed_forward(layer: LayerReader, x: Value) -> Value:
    output = gated_mlp(layer, layer.rms_norm("ffn_norm", x), gelu_tanh)
    if layer.model.count("expert_count", default=0, minimum=0):
        routed = experts(layer, x)
        output = layer.rms_norm("post_ffw_norm_1", output) + layer.rms_norm("post_ffw_norm_2", routed)
    return x + layer.rms_norm("post_ffw_norm", output)


def scale_output(layer: LayerReader, x: Value) -> Value:
    return LearnedScale(x, layer.weight("layer_output_scale", 1))


def experts(layer: LayerReader, x: Value) -> Value:
    """The router and the experts each have their own norm of the residual stream."""
    for_router = RmsNorm(x, x.width, layer.model.eps, layer.tensor("ffn_gate_inp.scale", x.width))
    for_experts = layer.rms_norm("pre_ffw_norm_2", x)
    logits = Scale(router_logits(layer, for_router), x.width**-0.5)
    routes = Route(logits, experts_per_token(layer), expert_scales=layer.tensor("ffn_down_exps.scale", logits.width))
    return routed_experts(layer, for_experts, routes, gelu_tanh, usually_merged=True)


def per_layer_embedding(model: ModelReader, embedded: Value) -> Value:
    """Mixes each layer's own embedding of the token with a projection of the main embedding."""
    size = model.count("embedding_length_per_layer_input")
    table = model.tensor("per_layer_token_embd.weight", model.vocab, model.layers * size)
    projection = model.tensor("per_layer_model_proj.weight", model.layers * size, embedded.width)
    projected = Scale(Linear(embedded, projection), embedded.width**-0.5)
    normed = RmsNorm(projected, size, model.eps, model.tensor("per_layer_proj_norm.weight", size))
    return Scale(normed + Scale(Embed(table), size**0.5), 2**-0.5)


def add_per_layer_input(layer: LayerReader, x: Value) -> Value:
    size = layer.model.count("embedding_length_per_layer_input")
    gated = gelu_tanh(layer.linear("inp_gate", x, size)) * PerLayerInput(size)
    return scale_output(layer, x + layer.rms_norm("post_norm", layer.linear("proj", gated, x.width)))


def read_config(config: Mapping[str, Any], shapes: ShapesConfig) -> None:
    shapes.metadata["final_logit_softcapping"] = float(config.get("final_logit_softcapping", 0))
    shapes.metadata["embedding_length_per_layer_input"] = int(config.get("hidden_size_per_layer_input", 0))
    shapes.metadata["attention.k_eq_v"] = bool(config.get("attention_k_eq_v"))
    shared = shapes.metadata["attention.shared_kv_layers"] = int(config.get("num_kv_shared_layers", 0))
    if config.get("use_double_wide_mlp"):
        first = shapes.layers - shared
        sizes = [shapes.ffn if layer < first else 2 * shapes.ffn for layer in range(len(config["layer_types"]))]
        shapes.metadata["feed_forward_length"] = sizes


FAMILY = Family(
    "gemma4",
    network,
    Checkpoint(
        "gemma4",
        read_config=read_config,
        config_defaults={"tie_word_embeddings": True},
        tensor_names={
            **SANDWICH_NORMS,
            "pre_ffw_norm_2": ("pre_feedforward_layernorm_2.weight",),
            "post_ffw_norm_1": ("post_feedforward_layernorm_1.weight",),
            "post_ffw_norm_2": ("post_feedforward_layernorm_2.weight",),
            "layer_output_scale": ("layer_scalar",),
            "ffn_gate_inp": ("router.proj.weight",),
            "ffn_gate_inp.scale": ("router.scale",),
            "ffn_down_exps.scale": ("router.per_expert_scale",),
            "per_layer_token_embd": ("embed_tokens_per_layer.weight",),
            "per_layer_model_proj": ("per_layer_model_projection.weight",),
            "per_layer_proj_norm": ("per_layer_projection_norm.weight",),
            "inp_gate": ("per_layer_input_gate.weight",),
            "proj": ("per_layer_projection.weight",),
            "post_norm": ("post_per_layer_input_norm.weight",),
        },
        activations=("gelu_pytorch_tanh",),
        ignored_tensors=(r"layers\.\d+\.self_attn\.(k_proj|v_proj|k_norm)\.weight",),
    ),
    applied_settings=("expert_count", "attention.sliding_window"),
    limits={"attention.shared_kv_layers": 512, "embedding_length_per_layer_input": 4096},
)
