# python -m embed.extract --config activity
# python -m mmists_jax.train --config activity --run runs/activity
# Results and hardware: docs/results.md
data:
  benchmark: activity
  time_unit: ms
  history: 3000
  horizon: 1000
  stride: 1000
  description: >-
    The data are the positions in metres of tags on the ankles, chest and belt of a person
    who moves about a room.
model:
  prior: false
  variable_layers: 4
  series_scaling: false  # all records share one scale, and validation prefers it
train:
  epochs: 25
  origin_shift: 1
  mirror:
    - [left_ankle_x, right_ankle_x, chest_x, belt_x]
    - [left_ankle_y, right_ankle_y, chest_y, belt_y]
