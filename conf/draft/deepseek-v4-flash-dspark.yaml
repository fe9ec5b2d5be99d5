# The drafter of the 0731 checkpoint. These types give the published file's size; the file has not been opened.
defaults: [_deepseek-dspark, _self_]
name: deepseek-v4-flash-dspark
hub:
  repo: unsloth/DeepSeek-V4-Flash-0731-GGUF
  file: dspark-DeepSeek-V4-Flash-0731-{quant}.gguf
quant_overrides:
  Q8_0:
    base: MXFP4
    markov_w1: BF16
    markov_w2: BF16
shapes:
  target: deepseek-v4-flash
  target_layers: 43
  hidden_size: 4096
  feature_layers: [40, 41, 42]
  metadata:
    expert_count: 256
    expert_used_count: 6
    expert_feed_forward_length: 2048
    attention: {q_lora_rank: 1024}
