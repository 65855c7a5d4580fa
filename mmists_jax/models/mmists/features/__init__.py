"""Histories and queries to the model's numeric inputs."""
