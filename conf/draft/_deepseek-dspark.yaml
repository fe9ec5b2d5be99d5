# What the DSpark drafters of DeepSeek V4 and V4.1 share.
shapes:
  vocab: 129280
  context: 1048576
  layers: 3
  heads: 64
  kv_heads: 1
  head_dim: 512
  block: 5
  mask_token: 128799
  shifted: true
  window: 128
  markov_rank: 256
  confidence: true
  metadata:
    expert_shared_count: 1
    expert_gating_func: 4
    expert_weights_norm: true
    expert_weights_scale: 1.5
    swiglu_clamp_exp: 10.0
    hyper_connection: {count: 4, sinkhorn_iterations: 20, epsilon: 1.0e-6}
    attention: {output_group_count: 8, output_lora_rank: 1024}
    rope: {dimension_count: 64}
