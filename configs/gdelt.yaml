# python -m embed.extract --config gdelt --data Time-IMM/data/GDELT
# python -m mmists_jax.train --config gdelt --data Time-IMM/data/GDELT --run runs/gdelt
# The data and their protocol: docs/reference.md
data:
  benchmark: gdelt
  time_unit: d
  history: 14
  horizon: 14
  stride: 14
  description: >-
    The data are world news events on one theme in one country: each event's Goldstein
    score, its counts of mentions, sources and articles, and its tone.
