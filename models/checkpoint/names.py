"""What checkpoints call each of GGUF's tensors."""

import re

# Of a plain decoder. Those of a layer follow `layers.N.`.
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
# The first of these that a checkpoint has wins, and over the usual name too.
OTHER_NAMES = {
    "attn_qkv": ["linear_attn.in_proj_qkv.weight", "self_attn.qkv_proj.weight"],
    "attn_gate": ["linear_attn.in_proj_z.weight", "self_attn.g_proj.weight"],
    "ssm_alpha": ["linear_attn.in_proj_a.weight"],
    "ssm_beta": ["linear_attn.in_proj_b.weight"],
    "ssm_a": ["linear_attn.A_log"],
    "ssm_dt.bias": ["linear_attn.dt_bias"],
    "ssm_conv1d": ["linear_attn.conv1d.weight"],
    "ssm_norm": ["linear_attn.norm.weight"],
    "ssm_out": ["linear_attn.out_proj.weight"],
    "post_attention_norm": ["post_attention_layernorm.weight"],
    "ffn_up": ["mlp.gate_up_proj.weight"],
    "ffn_norm": ["pre_feedforward_layernorm.weight"],
    "pre_ffw_norm_2": ["pre_feedforward_layernorm_2.weight"],
    **{f"post_ffw_norm{side}": [f"post_feedforward_layernorm{side}.weight"] for side in ("", "_1", "_2")},
    "layer_output_scale": ["layer_scalar"],
    "ffn_gate_inp": ["router.proj.weight", "mlp.gate.weight"],
    "ffn_gate_inp.scale": ["router.scale"],
    "ffn_down_exps.scale": ["router.per_expert_scale"],
    "exp_probs_b.bias": ["mlp.gate.e_score_correction_bias", "mlp.experts.e_score_correction_bias"],
    "ffn_gate_inp_shexp": ["mlp.shared_expert_gate.weight"],
    **{
        f"ffn_{role}_shexp": [f"mlp.{block}.{role}_proj.weight" for block in ("shared_experts", "shared_expert")]
        for role in ("gate", "up", "down")
    },
}
# Where a layer keeps its routed experts: stacked, as `gate_up_proj` and `down_proj`, or each under its number.
EXPERT_BLOCKS = ("experts", "mlp.experts")
WRAPPERS = re.compile(r"^(model\.|language_model\.)+")
# Towers for images and sound, MTP blocks, a tied head and cached RoPE tables take no part in the trunk's logits.
LEFT_OUT = re.compile(
    r"(visual|(vision|audio)_tower|embed_(vision|audio)|mtp)\.|lm_head\.weight|.*\.rotary_emb\.inv_freq"
)


def names_of(role: str) -> list[str]:
    return [*OTHER_NAMES.get(role, ()), *([USUAL_NAMES[role]] if role in USUAL_NAMES else ())]
