"""A table or a benchmark to a `Dataset`."""
