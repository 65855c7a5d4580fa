"""Scores and forecasts as tables, figures and an HTML page."""
