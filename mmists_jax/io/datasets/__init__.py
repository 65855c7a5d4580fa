"""Public benchmarks to a `Table`."""
