# python -m embed.extract --config physionet
# python -m mmists_jax.train --config physionet --run runs/physionet
# Results and hardware: docs/results.md
data:
  benchmark: physionet
  time_unit: h
  history: 24
  horizon: 24
  description: >-
    The data are the vital signs and laboratory results of a patient's first day in
    intensive care.
model:
  prior: false
  series_scaling: false  # all stays share one scale, and it gains nothing beyond noise
train:
  epochs: 10
  absolute_error: 0.35
  token_share: 0.25
  target_share: 0.3
