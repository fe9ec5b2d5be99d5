# The FFN size, the heads, eps and the RoPE base are those of Qwen3-Coder-30B's drafter, and are not confirmed.
# The repository's own config.json wins once it is downloaded.
name: qwen3-coder-next-dflash
hub:
  repo: z-lab/Qwen3-Coder-Next-DFlash
shapes:
  target: qwen3-coder-next
  target_layers: 48
  hidden_size: 2048
  vocab: 151936
  feature_layers: [3, 11, 23, 35, 43]
  layers: 8
  ffn: 6144
  heads: 32
  kv_heads: 4
  head_dim: 128
  eps: 1.0e-6
  rope_base: 1.0e+7
  block: 16
  mask_token: 151669
