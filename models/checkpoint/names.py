"""What checkpoints call the tensors that families share. A family's file lists any names of its own."""

import re

from luce.models.modeling.family import Checkpoint

# By GGUF's role. The names of a layer's tensors follow `layers.N.`.
USUAL_NAMES = {
    "token_embd": "embed_tokens.weight",
    "output_norm": "norm.weight",
    "output": "lm_head.weight",
    "attn_norm": "input_layernorm.weight",
    "ffn_norm": "post_attention_layernorm.weight",
    "ffn_gate": "mlp.gate_proj.weight",
    "ffn_up": "mlp.up_proj.weight",
    "ffn_down": "mlp.down_proj.weight",
    "attn_q": "self_attn.q_proj.weight",
    "attn_k": "self_attn.k_proj.weight",
    "attn_v": "self_attn.v_proj.weight",
    "attn_output": "self_attn.o_proj.weight",
    "attn_q_norm": "self_attn.q_norm.weight",
    "attn_k_norm": "self_attn.k_norm.weight",
}
# The roles that a plain dense decoder does not have.
OTHER_NAMES = {
    **{f"attn_{part}.bias": [f"self_attn.{part}_proj.bias"] for part in "qkv"},
    "post_attention_norm": ["post_attention_layernorm.weight"],
    "ffn_gate_inp": ["mlp.gate.weight"],
    "ffn_gate_inp_shexp": ["mlp.shared_expert_gate.weight"],
    **{
        f"ffn_{part}_shexp": [f"mlp.{block}.{part}_proj.weight" for block in ("shared_experts", "shared_expert")]
        for part in ("gate", "up", "down")
    },
}
# Where a layer keeps its routed experts: stacked as `gate_up_proj` and `down_proj`, or each under its number.
EXPERT_BLOCKS = ("experts", "mlp.experts")
WRAPPERS = re.compile(r"^(model\.|language_model\.|text_model\.|backbone\.)+")
# Vision and audio towers, MTP blocks, a tied LM head and cached RoPE tables take no part in the logits of text.
IGNORED = re.compile(
    r"(visual|(vision|audio)_tower|embed_(vision|audio)|vision_model|connector|multi_modal_projector|mtp)\."
    r"|lm_head\.weight|.*\.rotary_emb\.inv_freq"
)


def is_ignored(name: str, checkpoint: Checkpoint | None = None) -> bool:
    own = checkpoint.ignored_tensors if checkpoint else ()
    return bool(IGNORED.match(name)) or any(re.match(pattern, name) for pattern in own)


def names_of(role: str, checkpoint: Checkpoint | None = None) -> list[str]:
    """Lists the names to try, in order."""
    own = checkpoint.tensor_names.get(role, ()) if checkpoint else ()
    usual = [USUAL_NAMES[role]] if role in USUAL_NAMES else OTHER_NAMES.get(role, ())
    return [*own, *usual]
