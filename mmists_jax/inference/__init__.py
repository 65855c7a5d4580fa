"""From windows to final forecasts. Start at `pipeline.py`."""
