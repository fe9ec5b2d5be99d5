# The shapes are transformers' defaults for this checkpoint. The repository's own config.json wins once it is downloaded.
name: muse-glimmer-30b-dflash
hub:
  repo: meta-models/Muse-Glimmer-30B-assistant
shapes:
  target: muse-glimmer-30b
  target_layers: 52
  hidden_size: 6656
  vocab: 202048
  feature_layers: [1, 13, 25, 37, 49]
  layers: 5
  ffn: 19968
  heads: 32
  kv_heads: 8
  head_dim: 128
  eps: 1.0e-5
  rope_base: 5.0e+5
  block: 16
  mask_token: 201818
  window: 2048
  causal: false
