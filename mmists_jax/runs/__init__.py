"""A run: its directory, the model that it loads as, and its held-out data."""
