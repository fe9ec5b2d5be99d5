# The drafter of the first V4.1 checkpoint, which is the model's config's too. Neither of its files has been opened.
defaults: [_deepseek-dspark, _self_]
name: deepseek-v4.1-flash-dspark
hub:
  repo: Lucebox/DeepSeek-V4.1-Flash-DSpark-GGUF
  file: DeepSeek-V4.1-Flash-DSpark-draft-{quant}.gguf
quant: Q2K-Q4K
quant_overrides:
  Q2K-Q4K:
    base: Q4_K_M
    ffn_gate_exps: Q2_K
    ffn_up_exps: Q2_K
    ffn_down_exps: Q2_K
    ffn_down_shexp: Q4_K
    markov_w1: F16
    markov_w2: F16
  MXFP4-Q8:
    base: MXFP4
    markov_w1: F16
    markov_w2: F16
shapes:
  target: deepseek-v4.1-flash
  target_layers: 40
  hidden_size: 5120
  eps: 1.0e-20
  feature_layers: [36, 37, 38]
  metadata:
    expert_count: 128
    expert_used_count: 3
    expert_feed_forward_length: 2304
    hyper_connection: {single_pass: true}
    attention: {q_lora_rank: 1280}
