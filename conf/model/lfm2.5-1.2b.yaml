name: lfm2.5-1.2b
hub:
  repo: LiquidAI/LFM2.5-1.2B-Instruct-GGUF
  file: LFM2.5-1.2B-Instruct-{quant}.gguf
quant: Q4_K_M
shapes:
  family: lfm2
  layers: 16
  hidden_size: 2048
  ffn: 8192
  heads: 32
  head_dim: 64
  vocab: 65536
  tied: true
  context: 128000
  eps: 1.0e-5
  rope_base: 1.0e+6
  metadata:
    shortconv: {l_cache: 3}
    attention:
      head_count_kv: [0, 0, 8, 0, 0, 8, 0, 0, 8, 0, 8, 0, 8, 0, 8, 0]
thinking:
  default: never
# These are not confirmed against the model's card.
sampler:
  temperature: 0.1
  top_k: 50
  repetition_penalty: 1.05
