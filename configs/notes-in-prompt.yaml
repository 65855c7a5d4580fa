# Notes go into each window's prompt, beside its image and statistics.
embed:
  note_input: prompt
  layer: 8
  vision_layers: null
