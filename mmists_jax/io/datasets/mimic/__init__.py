"""MIMIC-III. Start at `reader.py`."""
