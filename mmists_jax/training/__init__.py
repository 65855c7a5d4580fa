"""Optimising the weights."""
