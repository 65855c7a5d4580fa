"""Forecasts to scores."""
