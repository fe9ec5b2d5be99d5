name: gemma-4-31b
draft: gemma-4-31b-dflash
hub:
  repo: bartowski/google_gemma-4-31B-it-GGUF
  file: google_gemma-4-31B-it-{quant}.gguf
quant: Q4_K_M
shapes:
  family: gemma4
  layers: 60
  hidden_size: 5376
  ffn: 21504
  heads: 32
  head_dim: 512
  vocab: 262144
  tied: true
  context: 262144
  rope_base: 1.0e+6
  metadata:
    final_logit_softcapping: 30.0
    embedding_length_per_layer_input: 0
    attention:
      sliding_window: 1024
      sliding_window_pattern: [true, true, true, true, true, false]
      head_count_kv: [16, 16, 16, 16, 16, 4]
      key_length_swa: 256
      value_length_swa: 256
    rope: {freq_base_swa: 1.0e+4, dimension_count_swa: 256}
vision:
  family: gemma4v
  file: mmproj-google_gemma-4-31B-it-f16.gguf
  layers: 27
  hidden_size: 1152
  ffn: 4304
  heads: 16
  metadata: {standardize: true}
# No separate values for replies without thinking are known, so both modes use these.
sampler:
  temperature: 1.0
  top_p: 0.95
  top_k: 64
