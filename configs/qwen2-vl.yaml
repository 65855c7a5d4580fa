# Qwen2-VL as the backbone; it has not run with real weights (docs/reference.md).
embed:
  backbone: Qwen/Qwen2-VL-2B-Instruct
  vision_layers: null
  image_size: 112
