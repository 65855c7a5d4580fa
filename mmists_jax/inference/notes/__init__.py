"""The note correction: what notes add to a trained model's forecasts. NumPy and SciPy only."""
