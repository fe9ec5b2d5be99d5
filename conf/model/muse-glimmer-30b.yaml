name: muse-glimmer-30b
draft: muse-glimmer-30b-dflash
hub:
  repo: unsloth/Muse-Glimmer-30B-GGUF
  file: Muse-Glimmer-30B-{quant}.gguf
quant: UD-Q4_K_XL
quant_overrides:
  UD-Q4_K_XL: {output: Q5_K, attn_v: Q4_K, attn_output: Q4_K*45 Q5_K, ffn_down: Q4_K}
shapes:
  family: muse-glimmer
  layers: 52
  hidden_size: 6656
  ffn: 19968
  heads: 32
  kv_heads: 2
  head_dim: 128
  vocab: 202048
  tied: false
  context: 131072
  eps: 1.0e-5
  rope_base: 5.0e+5
  metadata:
    logit_scale: 0.19611613513818404
    final_logit_softcapping: 20.0
    attention: {sliding_window: 2048, sliding_window_pattern: 4}
# The model always reasons.
thinking:
  default: always
# These values are not confirmed against the model's card.
sampler:
  temperature: 1.0
  top_p: 0.95
  top_k: 64
