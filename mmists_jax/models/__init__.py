"""The networks: MM-ISTS, the priors, and the layers that they share."""
