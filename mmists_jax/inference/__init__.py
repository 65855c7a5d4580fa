"""Weights and samples to calibrated forecasts."""
