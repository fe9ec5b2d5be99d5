name: nemotron-3-nano-4b
hub:
  repo: unsloth/NVIDIA-Nemotron-3-Nano-4B-GGUF
quant: Q4_K_M
shapes:
  family: nemotron_h
  layers: 42
  hidden_size: 3136
  heads: 40
  head_dim: 128
  vocab: 131072
  context: 262144
  eps: 1.0e-5
  metadata:
    ssm: {inner_size: 7680, time_step_rank: 96, group_count: 8, state_size: 128, conv_kernel: 4}
    # The layers are M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-.
    feed_forward_length: [
      0, 12544, 0, 12544, 0, 12544, 0, 0, 12544, 0, 12544, 0, 0, 12544, 0, 12544, 0, 0, 12544, 0, 12544, 0, 12544, 0, 0,
      12544, 0, 12544, 0, 12544, 0, 0, 0, 12544, 0, 0, 0, 12544, 0, 12544, 0, 12544
    ]
    attention:
      layer_norm_epsilon: 1.0e-5
      head_count_kv: [
        0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0, 0,
        0, 0, 0, 0, 0
      ]
# These are not confirmed against the model's card.
sampler:
  temperature: 1.0
  top_p: 0.95
