name: gemma-3-27b
hub:
  repo: bartowski/google_gemma-3-27b-it-GGUF
  file: google_gemma-3-27b-it-{quant}.gguf
quant: Q4_K_M
shapes:
  family: gemma3
  layers: 62
  hidden_size: 5376
  ffn: 21504
  heads: 32
  kv_heads: 16
  head_dim: 128
  vocab: 262144
  tied: true
  context: 131072
  rope_base: 1.0e+6
  metadata:
    attention: {sliding_window: 1024}
    rope:
      scaling: {type: linear, factor: 8.0}
# These are Google's usual values. They are not confirmed against the gated repository's generation_config.json.
sampler:
  temperature: 1.0
  top_p: 0.95
  top_k: 64
