name: granite-4.1-8b
hub:
  repo: ibm-granite/granite-4.1-8b-GGUF
  file: granite-4.1-8b-{quant}.gguf
quant: Q4_K_M
shapes:
  family: granite
  layers: 40
  hidden_size: 4096
  ffn: 12800
  heads: 32
  kv_heads: 8
  head_dim: 128
  vocab: 100352
  tied: false
  context: 131072
  eps: 1.0e-5
  rope_base: 1.0e+7
  metadata:
    embedding_scale: 12.0
    residual_scale: 0.22
    logit_scale: 16.0
    attention: {scale: 0.0078125}
