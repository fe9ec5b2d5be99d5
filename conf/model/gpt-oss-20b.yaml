name: gpt-oss-20b
draft: gpt-oss-20b-dflash
hub:
  repo: ggml-org/gpt-oss-20b-GGUF
  file: gpt-oss-20b-{quant}.gguf
quant: MXFP4
shapes:
  family: gpt-oss
  layers: 24
  hidden_size: 2880
  ffn: 2880
  heads: 64
  kv_heads: 8
  head_dim: 64
  vocab: 201088
  context: 131072
  eps: 1.0e-5
  rope_base: 1.5e+5
  metadata:
    expert_count: 32
    expert_used_count: 4
    expert_feed_forward_length: 2880
    attention: {sliding_window: 128}
    rope:
      scaling: {type: yarn, factor: 32.0, original_context_length: 4096}
sampler:
  temperature: 1.0
thinking:
  default: always
