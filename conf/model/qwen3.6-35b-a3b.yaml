name: qwen3.6-35b-a3b
draft: qwen3.6-35b-a3b-dflash
hub:
  repo: unsloth/Qwen3.6-35B-A3B-GGUF
  file: Qwen3.6-35B-A3B-{quant}.gguf
quant: UD-Q4_K_M
quant_overrides:
  # Which three layers have Q6_K is a guess.
  UD-Q4_K_M:
    ffn_down_exps: Q5_K*37 Q6_K
    token_embd: Q8_0
    attn_qkv: Q8_0
    attn_gate: Q8_0
    attn_q: Q8_0
    attn_k: Q8_0
    attn_v: Q8_0
    attn_output: Q8_0
    ssm_out: Q8_0
    ssm_alpha: F32
    ssm_beta: F32
    ffn_gate_shexp: Q8_0
    ffn_up_shexp: Q8_0
    ffn_down_shexp: Q8_0
shapes:
  family: qwen35moe
  layers: 40
  hidden_size: 2048
  heads: 16
  kv_heads: 2
  head_dim: 256
  vocab: 248320
  context: 262144
  rope_base: 1.0e+7
  rope_dims: 64
  attention_interval: 4
  key_heads: 16
  value_heads: 32
  ssm_head_dim: 128
  metadata:
    expert_count: 256
    expert_used_count: 8
    expert_feed_forward_length: 512
    expert_shared_feed_forward_length: 512
vision:
  family: qwen3vl_merger
  layers: 27
  hidden_size: 1152
  ffn: 4304
  heads: 16
  image_size: 768
  metadata: {spatial_merge_size: 2}
# Neither mode is confirmed against this model's own card.
# The presence penalty with thinking is Qwen3.5's, and the non-thinking values are Qwen3.6-27B's.
sampler:
  temperature: 1.0
  top_p: 0.95
  top_k: 20
  presence_penalty: 1.5
non_thinking_sampler:
  temperature: 0.7
  top_p: 0.8
  presence_penalty: 1.5
