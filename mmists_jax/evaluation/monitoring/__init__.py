"""Scores by id and period, and tests of whether they are worse than a run's held-out scores."""
