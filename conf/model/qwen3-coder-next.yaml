name: qwen3-coder-next
draft: qwen3-coder-next-dflash
hub:
  repo: unsloth/Qwen3-Coder-Next-GGUF
  file: Qwen3-Coder-Next-{quant}.gguf
quant: Q4_K_M
shapes:
  family: qwen3next
  layers: 48
  hidden_size: 2048
  heads: 16
  kv_heads: 2
  head_dim: 256
  vocab: 151936
  context: 262144
  rope_base: 5.0e+6
  rope_dims: 64
  attention_interval: 4
  key_heads: 16
  value_heads: 32
  ssm_head_dim: 128
  metadata:
    expert_count: 512
    expert_used_count: 10
    expert_feed_forward_length: 512
    expert_shared_feed_forward_length: 512
# These and the RoPE base are not confirmed against the model's card.
sampler:
  temperature: 1.0
  top_p: 0.95
  top_k: 40
