name: phi-4-mini
hub:
  repo: bartowski/microsoft_Phi-4-mini-instruct-GGUF
  file: microsoft_Phi-4-mini-instruct-{quant}.gguf
quant: Q4_K_M
shapes:
  family: phi3
  layers: 32
  hidden_size: 3072
  ffn: 8192
  heads: 24
  kv_heads: 8
  head_dim: 128
  rope_dims: 96
  vocab: 200064
  tied: true
  context: 131072
  eps: 1.0e-5
  metadata:
    rope:
      frequency_factors: true
      scaling: {original_context_length: 4096, attn_factor: 1.190238}
