"""MM-ISTS in Flax NNX: one file for each part of the method. Start at `mmists.py`."""
