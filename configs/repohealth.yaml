# python -m embed.extract --config repohealth --data Time-IMM/data/RepoHealth
# python -m mmists_jax.train --config repohealth --data Time-IMM/data/RepoHealth --run runs/repohealth
# The data and their protocol: docs/reference.md
data:
  benchmark: repohealth
  time_unit: d
  history: 31
  horizon: 31
  stride: 31
  description: >-
    The data are the counts, ages and comment volumes of the issues and pull requests of an
    open-source repository.
