"""Queries for tests that build forecasts by hand."""

import numpy as np

from mmists_jax.data.histories import Queries


def build_queries(value, time=None, variable=None):
    """Each query is a sample by itself."""
    count = len(value)
    variable = np.zeros(count, int) if variable is None else variable
    return Queries(np.arange(count), variable, np.ones(count) if time is None else time, value)
