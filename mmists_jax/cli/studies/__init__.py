"""Studies of many runs: their grid, results table and figure."""
