# The method as its paper states it, laid over a data set: --config activity --config paper
# docs/method.md says what the paper leaves open, and how we fill it.
embed:
  layer: 20
  vision_layers: null
  image_size: 128
  statistics: wordy
  tau: 0.8
  tokens: all
  note_input: prompt
model:
  mllm: true
  prior: false
  patch: 1
  max_points: null
  extra_features: false
  series_scaling: false
  bounds: false
train:
  absolute_error: 0
  huber: null
  token_share: 1
  target_share: 1
  origin_shift: 0
  mirror: []
