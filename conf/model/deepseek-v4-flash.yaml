# The 0731 checkpoint in ds4's 2-bit recipe. These types give the published file's size; the file has not been opened.
name: deepseek-v4-flash
draft: deepseek-v4-flash-dspark
expert_device: cpu
hub:
  repo: antirez/deepseek-v4-gguf
  file: DeepSeek-V4-Flash-{quant}-w2Q2K-AProjQ8-SExpQ8-OutQ8-chat-v2-imatrix-0731.gguf
quant: IQ2XXS
quant_overrides:
  IQ2XXS:
    base: Q8_0
    ffn_gate_exps: IQ2_XXS
    ffn_up_exps: IQ2_XXS
    ffn_down_exps: Q2_K
    token_embd: F16
    ffn_gate_inp: F16
    hc_attn_fn: F16
    hc_ffn_fn: F16
    output_hc_fn: F16
    attn_compressor_kv: F16
    attn_compressor_gate: F16
    indexer_compressor_kv: F16
    indexer_compressor_gate: F16
    indexer.attn_q_b: F16
    indexer.proj: F16
shapes:
  family: deepseek4
  layers: 43
  hidden_size: 4096
  heads: 64
  kv_heads: 1
  head_dim: 512
  rope_dims: 64
  vocab: 129280
  context: 1048576
  metadata:
    hash_layer_count: 3
    expert_count: 256
    expert_used_count: 6
    expert_feed_forward_length: 2048
    expert_shared_count: 1
    expert_gating_func: 4
    expert_weights_norm: true
    expert_weights_scale: 1.5
    swiglu_clamp_exp: 10.0
    hyper_connection: {count: 4, sinkhorn_iterations: 20, epsilon: 1.0e-6}
    attention:
      q_lora_rank: 1024
      output_group_count: 8
      output_lora_rank: 1024
      sliding_window: 128
      compress_rope_freq_base: 1.6e+5
      compress_ratios: [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
                        4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4]
      indexer: {head_count: 64, key_length: 128, top_k: 512}
    rope:
      scaling: {type: yarn, factor: 16.0, original_context_length: 65536}
# This is not confirmed against the model's card.
sampler:
  temperature: 1.0
