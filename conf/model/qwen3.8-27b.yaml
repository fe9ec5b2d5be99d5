name: qwen3.8-27b
hub:
  repo: unsloth/Qwen3.8-27B-GGUF
  file: Qwen3.8-27B-{quant}.gguf
draft: qwen3.8-27b-dflash2
quant: UD-IQ4_XS
quant_overrides:
  # These match the published file's count of each type and its bytes per token. Each layer's type is a guess.
  UD-IQ4_XS:
    token_embd: Q3_K
    output: Q5_K
    ssm_alpha: Q8_0
    ssm_beta: Q8_0
    attn_qkv: Q4_K*19 IQ4_XS
    ssm_out: Q5_K*20 IQ4_XS
    attn_q: IQ4_XS*16 Q6_K
    attn_k: IQ4_NL Q4_K*15 Q8_0
    attn_v: Q6_K*2 Q5_K*14 Q8_0
    attn_output: IQ4_XS*16 Q6_K
    ffn_gate: IQ3_S*23 IQ3_XXS*9 Q3_K*4 IQ2_S*4 IQ2_XS IQ4_XS*23 Q6_K
    ffn_up: Q2_K IQ2_XS IQ2_S*3 Q3_K*4 IQ3_XXS*8 IQ3_S*23 Q4_K*21 IQ4_XS*3 Q6_K
    ffn_down: Q5_K*16 IQ4_XS*48 Q6_K
    nextn.eh_proj: Q6_K
shapes:
  family: qwen35
  layers: 64
  hidden_size: 5120
  ffn: 17408
  heads: 24
  kv_heads: 4
  head_dim: 256
  vocab: 248320
  tied: false
  context: 262144
  eps: 1.0e-6
  rope_base: 1.0e+7
  rope_dims: 64
  attention_interval: 4
  key_heads: 16
  value_heads: 48
  ssm_head_dim: 128
  mtp: true
vision:
  family: qwen3vl_merger
  file: mmproj-F16.gguf
  layers: 27
  hidden_size: 1152
  ffn: 4304
  heads: 16
  image_size: 768
  metadata: {spatial_merge_size: 2}
sampler:
  temperature: 1.0
  top_p: 0.95
  top_k: 20
non_thinking_sampler:
  temperature: 0.7
  top_p: 0.8
  presence_penalty: 1.5
