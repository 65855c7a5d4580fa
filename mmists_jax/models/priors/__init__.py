"""Pretrained networks that forecast any series without training. Start at `base.py`."""
