# The shapes come from third-party listings. The repository's own config.json wins once it is downloaded.
name: nemotron-3.5-lightning-30b-a3b-dflash
hub:
  repo: nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4-DFlash
shapes:
  target: nemotron-3.5-lightning-30b-a3b
  target_layers: 52
  hidden_size: 2688
  vocab: 131072
  context: 1048576
  feature_layers: [1, 5, 19, 29, 41, 51]
  layers: 6
  ffn: 6144
  heads: 32
  kv_heads: 2
  head_dim: 128
  eps: 1.0e-6
  rope_base: 1.0e+4
  block: 8
  mask_token: 990
  causal: false
  own_embedding: true
  metadata:
    rope:
      scaling: {type: yarn, factor: 128.0, original_context_length: 8192}
