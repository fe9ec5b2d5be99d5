name: gemma-4-e4b
hub:
  repo: bartowski/google_gemma-4-E4B-it-GGUF
  file: google_gemma-4-E4B-it-{quant}.gguf
quant: Q4_K_M
shapes:
  family: gemma4
  layers: 42
  hidden_size: 2560
  ffn: 10240
  heads: 8
  kv_heads: 2
  head_dim: 512
  vocab: 262144
  tied: true
  context: 131072
  rope_base: 1.0e+6
  metadata:
    final_logit_softcapping: 30.0
    embedding_length_per_layer_input: 256
    attention:
      shared_kv_layers: 18
      k_eq_v: false
      sliding_window: 512
      sliding_window_pattern: [true, true, true, true, true, false]
      key_length_swa: 256
      value_length_swa: 256
    rope: {freq_base_swa: 1.0e+4, dimension_count_swa: 256}
vision:
  family: gemma4v
  layers: 16
  hidden_size: 768
  ffn: 3072
  heads: 12
  metadata: {use_clipped_linears: true}
# No separate values for replies without thinking are known, so both modes use these.
sampler:
  temperature: 1.0
  top_p: 0.95
  top_k: 64
