"""Studies of many runs: their plan, results table and figure."""
