name: lfm2-8b-a1b
hub:
  repo: LiquidAI/LFM2-8B-A1B-GGUF
  file: LFM2-8B-A1B-{quant}.gguf
quant: Q4_K_M
shapes:
  family: lfm2moe
  layers: 24
  hidden_size: 2048
  ffn: 7168
  heads: 32
  head_dim: 64
  vocab: 65536
  tied: true
  context: 128000
  eps: 1.0e-5
  rope_base: 1.0e+6
  metadata:
    leading_dense_block_count: 2
    expert_count: 32
    expert_used_count: 4
    expert_feed_forward_length: 1792
    expert_gating_func: 2
    shortconv: {l_cache: 3}
    attention:
      head_count_kv: [0, 0, 8, 0, 0, 0, 8, 0, 0, 0, 8, 0, 0, 0, 8, 0, 0, 0, 8, 0, 0, 8, 0, 0]
# These are not confirmed against the model's card.
sampler:
  temperature: 0.3
  min_p: 0.15
  repetition_penalty: 1.05
