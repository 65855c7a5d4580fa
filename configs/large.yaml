# Three wider models side by side, laid over a data set: --config activity --config large
# Results and hardware: docs/results.md
model:
  members: 3
  width: 48
  heads: 4
  variable_layers: 3
train:
  absolute_error: 0.3
