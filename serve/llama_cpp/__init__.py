"""The routes of llama.cpp's server that editors use: /infill, /tokenize and /detokenize."""
