"""Ragged samples to fixed-shape batches."""
