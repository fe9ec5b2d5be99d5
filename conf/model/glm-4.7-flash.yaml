# The published GGUF files have no MTP block. The checkpoint zai-org/GLM-4.7-Flash has one, and imports with it.
name: glm-4.7-flash
hub:
  repo: unsloth/GLM-4.7-Flash-GGUF
  file: GLM-4.7-Flash-{quant}.gguf
quant: Q4_K_M
quant_overrides: # These are inferred from the published file's size.
  Q4_K_M:
    attn_kv_a_mqa: Q8_0
    attn_k_b: Q8_0
    attn_v_b: Q8_0
    ffn_gate_shexp: Q5_K
    ffn_up_shexp: Q5_K
    ffn_down_shexp: Q6_K
shapes:
  family: deepseek2
  layers: 47
  hidden_size: 2048
  ffn: 10240
  heads: 20
  kv_heads: 1
  head_dim: 576
  vocab: 154880
  context: 202752
  eps: 1.0e-5
  rope_base: 1.0e+6
  rope_dims: 64
  metadata:
    leading_dense_block_count: 1
    expert_count: 64
    expert_used_count: 4
    expert_feed_forward_length: 1536
    expert_shared_count: 1
    expert_gating_func: 2
    expert_weights_norm: true
    expert_weights_scale: 1.8
    attention: {q_lora_rank: 768, kv_lora_rank: 512, value_length: 512, key_length_mla: 256, value_length_mla: 256}
# These are not confirmed against the model's card.
sampler:
  temperature: 1.0
  top_p: 0.95
