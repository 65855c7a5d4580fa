# python -m embed.extract --config cesnet --data Time-IMM/data/CESNET
# python -m mmists_jax.train --config cesnet --data Time-IMM/data/CESNET --run runs/cesnet
# The data and their protocol: docs/reference.md
data:
  benchmark: cesnet
  time_unit: d
  history: 7
  horizon: 7
  stride: 7
  periods: [1d]
  description: >-
    The data are the flows, packets, bytes and other traffic statistics of a device on a
    network.
