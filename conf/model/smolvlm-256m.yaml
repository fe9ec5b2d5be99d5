name: smolvlm-256m
hub:
  repo: HuggingFaceTB/SmolVLM-256M-Instruct
scorer: smollm2-135m
quant: Q8_0
shapes:
  family: llama
  layers: 30
  hidden_size: 576
  ffn: 1536
  heads: 9
  kv_heads: 3
  head_dim: 64
  vocab: 49280
  tied: false
  context: 8192
  eps: 1.0e-5
  rope_base: 1.0e+5
vision:
  family: idefics3
  layers: 12
  hidden_size: 768
  ffn: 3072
  heads: 12
  image_size: 512
  metadata:
    preproc_image_size: 2048
    projector: {scale_factor: 4}
# The checkpoint's generation_config.json does not sample.
sampler:
  temperature: 0.0
