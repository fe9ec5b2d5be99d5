# The drafter of Vision-Exp. Its types are taken to be those of the 0731 checkpoint's; the file has not been opened.
defaults: [deepseek-v4-flash-dspark, _self_]
name: deepseek-v4-flash-vision-dspark
hub:
  repo: ggml-org/DeepSeek-V4-Flash-Vision-Exp-GGUF
  file: dspark-DeepSeek-V4-Flash-Vision-Exp-MXFP4.gguf
shapes:
  target: deepseek-v4-flash-vision
