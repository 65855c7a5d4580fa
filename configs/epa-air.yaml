# python -m embed.extract --config epa-air --data Time-IMM/data/EPA-Air
# python -m mmists_jax.train --config epa-air --data Time-IMM/data/EPA-Air --run runs/epa-air
# The data and their protocol: docs/reference.md
data:
  benchmark: epa-air
  time_unit: d
  history: 7
  horizon: 7
  stride: 7
  periods: [1d]
  description: >-
    The data are the temperature, fine particles, air quality index and ozone of a county in
    the United States.
