name: nemotron-3-nano-30b-a3b
hub:
  repo: unsloth/Nemotron-3-Nano-30B-A3B-GGUF
  file: Nemotron-3-Nano-30B-A3B-{quant}.gguf
# K-quants need rows of a multiple of 256, which this model lacks. So its Q4_K_M is mostly Q5_0, and exceeds 24 GB.
quant: IQ4_NL
shapes:
  family: nemotron_h_moe
  layers: 52
  hidden_size: 2688
  heads: 32
  head_dim: 128
  vocab: 131072
  context: 1048576
  eps: 1.0e-5
  metadata:
    expert_count: 128
    expert_used_count: 6
    expert_feed_forward_length: 1856
    expert_shared_feed_forward_length: 3712
    expert_weights_norm: true
    expert_weights_scale: 2.5
    ssm: {inner_size: 4096, time_step_rank: 64, group_count: 8, state_size: 128, conv_kernel: 4}
    # The layers are MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME.
    feed_forward_length: [
      0, 1856, 0, 1856, 0, 0, 1856, 0, 1856, 0, 1856, 0, 0, 1856, 0, 1856, 0, 1856, 0, 0, 1856, 0, 1856, 0, 1856, 0, 0,
      1856, 0, 1856, 0, 1856, 0, 0, 1856, 0, 1856, 0, 1856, 0, 1856, 0, 0, 1856, 0, 1856, 0, 1856, 0, 1856, 0, 1856
    ]
    attention:
      layer_norm_epsilon: 1.0e-5
      head_count_kv: [
        0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0,
        0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0
      ]
# These are not confirmed against the model's card.
sampler:
  temperature: 1.0
  top_p: 1.0
