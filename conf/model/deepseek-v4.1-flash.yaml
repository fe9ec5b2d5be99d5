# ds4's 2-bit recipe, whose file has not been opened. Its Engram tables are in FP8, which is 3% smaller than Q8_0.
name: deepseek-v4.1-flash
draft: deepseek-v4.1-flash-dspark
expert_device: cpu
hub:
  repo: antirez/deepseek-v4.1-flash-gguf
  file: DeepSeek-V4.1-Flash-{quant}.gguf
quant: Q2
quant_overrides:
  Q2:
    base: Q8_0
    ffn_gate_exps: IQ2_XXS
    ffn_up_exps: IQ2_XXS
    ffn_down_exps: Q2_K
    token_embd: F16
    hc_attn_fn: F16
    hc_ffn_fn: F16
    attn_compressor_kv: F16
    attn_compressor_gate: F16
    indexer.attn_k: F16
    indexer.attn_q_b: F16
    indexer.proj: F16
    engram_kv: F16
shapes:
  family: deepseek41
  layers: 40
  hidden_size: 5120
  heads: 64
  kv_heads: 1
  head_dim: 512
  rope_dims: 64
  vocab: 129280
  context: 1048576
  eps: 1.0e-20
  metadata:
    hash_layer_count: 0
    expert_count: 384
    expert_used_count: 6
    expert_feed_forward_length: 2304
    expert_shared_count: 1
    expert_gating_func: 4
    expert_weights_norm: true
    expert_weights_scale: 1.5
    swiglu_clamp_exp: 10.0
    hyper_connection: {count: 4, sinkhorn_iterations: 20, epsilon: 1.0e-6}
    attention:
      q_lora_rank: 1280
      output_group_count: 8
      output_lora_rank: 1024
      sliding_window: 128
      compress_rope_freq_base: 1.6e+5
      compress_ratios: [0, 0, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2,
                        1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
      kv_source_layers: [2, 8, 14, 20]
      indexer:
        head_count: 32
        key_length: 128
        top_k: 512
        source_layers: [2, 8, 14, 20, 24, 28, 32, 36]
        candidate_source_layer: 20
        candidate_top_k_blocks: 2048
        candidate_block_size: 8
    rope:
      scaling: {type: yarn, factor: 16.0, original_context_length: 65536}
    embedding_length_per_layer_input: 256
    engram: {pad_token_id: 2}
    # Each head's table has the next prime number of rows from `head_vocab_size` on.
    ple: {layers: [1, 14], ngram_size: 4, heads_per_ngram: 8, head_vocab_size: 16000000}
# This is not confirmed against the model's card.
sampler:
  temperature: 1.0
