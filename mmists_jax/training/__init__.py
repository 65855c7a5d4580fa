"""From a data set to a trained run. Start at `fitting.py`."""
