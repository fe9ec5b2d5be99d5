# Vision-Exp is a checkpoint of its own. These types give the published size to 0.4%; the file has not been opened.
defaults: [deepseek-v4-flash, _self_]
name: deepseek-v4-flash-vision
draft: deepseek-v4-flash-vision-dspark
hub:
  repo: ggml-org/DeepSeek-V4-Flash-Vision-Exp-GGUF
  file: DeepSeek-V4-Flash-Vision-Exp-{quant}-00001-of-00002.gguf
quant: Q2_K_S
quant_overrides:
  Q2_K_S:
    base: Q8_0
    ffn_gate_exps: Q2_K
    ffn_up_exps: Q2_K
    ffn_down_exps: Q2_K
shapes:
  eps: 1.0e-20
  metadata: {vision: true}
vision:
  family: deepseek4v
  file: mmproj-DeepSeek-V4-Flash-Vision-Exp-BF16.gguf
  layers: 32
  hidden_size: 1024
  ffn: 2816
  heads: 16
  patch_size: 14
  metadata:
    image_min_pixels: 147456
    projector: {scale_factor: 3}
