# python -m embed.extract --config mimic --data mimic-iii/   # or --data full_dataset.csv
# python -m mmists_jax.train --config mimic --data mimic-iii/ --run runs/mimic
# The data and their protocol: docs/reference.md
data:
  benchmark: mimic
  time_unit: h
  history: 24
  horizon: 24
  description: >-
    The data are the infusions, laboratory results, fluid outputs and prescriptions of the first
    day of an intensive care patient's admission.
train:  # not tuned on these data
  epochs: 10
  absolute_error: 0.3
