# python -m embed.extract --config clustertrace --data Time-IMM/data/ClusterTrace
# python -m mmists_jax.train --config clustertrace --data Time-IMM/data/ClusterTrace --run runs/clustertrace
# The data and their protocol: docs/reference.md
data:
  benchmark: clustertrace
  time_unit: h
  history: 12
  horizon: 12
  stride: 12
  description: >-
    The data are the counts of jobs, tasks and instances on a machine in a GPU cluster, and
    its load.
