"""The shipped prior: a long context, seasons and covariates. Start at `context_prior.py`."""
