"""The run directory, written and restored."""
