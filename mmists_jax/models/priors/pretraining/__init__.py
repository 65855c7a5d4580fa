"""Pretraining the prior on generated series."""
