name: devstral-small-2-24b
hub:
  repo: bartowski/mistralai_Devstral-Small-2-24B-Instruct-2512-GGUF
  file: mistralai_Devstral-Small-2-24B-Instruct-2512-{quant}.gguf
quant: Q4_K_M
shapes:
  family: mistral3
  layers: 40
  hidden_size: 5120
  ffn: 32768
  heads: 32
  kv_heads: 8
  head_dim: 128
  vocab: 131072
  tied: false
  context: 393216
  eps: 1.0e-5
  rope_base: 1.0e+8
  metadata:
    attention: {temperature_scale: 0.1}
    rope:
      scaling: {type: yarn, factor: 48.0, original_context_length: 8192, yarn_log_multiplier: 1.0}
# This is Mistral's usual value for Devstral. It is not confirmed against the model's card.
sampler:
  temperature: 0.15
