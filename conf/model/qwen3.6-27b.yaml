name: qwen3.6-27b
hub:
  repo: unsloth/Qwen3.6-27B-GGUF
  file: Qwen3.6-27B-{quant}.gguf
draft: qwen3.6-27b-dflash
quant: Q4_K_M
quant_overrides:
  Q4_K_M: {ssm_out: Q5_K, ssm_alpha: F32, ssm_beta: F32}
  IQ4_XS: {token_embd: Q4_K, ffn_down: IQ4_XS, ssm_out: Q5_K, ssm_alpha: F32, ssm_beta: F32}
shapes:
  family: qwen35
  layers: 64
  hidden_size: 5120
  ffn: 17408
  heads: 24
  kv_heads: 4
  head_dim: 256
  vocab: 248320
  tied: false
  context: 262144
  eps: 1.0e-6
  rope_base: 1.0e+7
  rope_dims: 64
  attention_interval: 4
  key_heads: 16
  value_heads: 48
  ssm_head_dim: 128
vision:
  family: qwen3vl_merger
  layers: 27
  hidden_size: 1152
  ffn: 4304
  heads: 16
  image_size: 768
  metadata: {spatial_merge_size: 2}
sampler:
  temperature: 1.0
  top_p: 0.95
  top_k: 20
non_thinking_sampler:
  temperature: 0.7
  top_p: 0.8
  presence_penalty: 1.5
