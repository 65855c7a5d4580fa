"""The steps from a model's output to the final distribution."""
