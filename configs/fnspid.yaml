# python -m embed.extract --config fnspid --data Time-IMM/data/FNSPID
# python -m mmists_jax.train --config fnspid --data Time-IMM/data/FNSPID --run runs/fnspid
# The data and their protocol: docs/reference.md
data:
  benchmark: fnspid
  time_unit: d
  history: 31
  horizon: 31
  stride: 31
  description: >-
    The data are the daily prices and trading volume of a stock or fund.
