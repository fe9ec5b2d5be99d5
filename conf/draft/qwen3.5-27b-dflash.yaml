# The shapes are those of the first release. The repository's own config.json wins once it is downloaded.
defaults: [_qwen-27b, _self_]
name: qwen3.5-27b-dflash
hub:
  repo: z-lab/Qwen3.5-27B-DFlash
shapes:
  target: qwen3.5-27b
