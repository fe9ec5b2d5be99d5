# The shapes come from third-party listings, and give the published file's size.
# The feature layers, eps and RoPE are not confirmed. The repository's own config.json wins once it is downloaded.
name: gpt-oss-20b-dflash
hub:
  repo: z-lab/gpt-oss-20b-DFlash
shapes:
  target: gpt-oss-20b
  target_layers: 24
  hidden_size: 2880
  vocab: 201088
  context: 131072
  feature_layers: [1, 6, 11, 16, 21]
  layers: 8
  ffn: 7680
  heads: 64
  kv_heads: 8
  head_dim: 64
  eps: 1.0e-5
  rope_base: 1.5e+5
  block: 8
  mask_token: 200000
  attention_bias: true
  metadata:
    rope:
      scaling: {type: yarn, factor: 32.0, original_context_length: 4096, yarn_truncate: false}
