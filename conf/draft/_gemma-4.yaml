# What the DFlash drafters of the Gemma 4 models share.
shapes:
  vocab: 262144
  layers: 5
  kv_heads: 8
  head_dim: 128
  rope_base: 1.0e+6
  block: 16
  mask_token: 4
  window: 2048
  sliding: [0, 1, 2, 3]
