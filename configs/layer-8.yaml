# Windows' tokens from layer 8 of the language model, after the whole vision tower.
embed:
  layer: 8
  vision_layers: null
