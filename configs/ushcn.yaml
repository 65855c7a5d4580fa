# python -m embed.extract --config ushcn
# python -m mmists_jax.train --config ushcn --run runs/ushcn
# The data and their protocol: docs/reference.md
data:
  benchmark: ushcn
  history: 24
  horizon: 1
  stride: 1
  periods: [11.765]  # a year: the file has 2,500 steps to 51 years, and 200 to 48 "months"
  description: >-
    The data are five standardised daily readings of rain, snow and temperature at a weather
    station in the United States. Time is in months.
