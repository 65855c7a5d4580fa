"""MM-ISTS: forecasts for irregularly sampled time series."""

import os
from typing import TYPE_CHECKING, Any

from mmists_jax.errors import InputError

if TYPE_CHECKING:
    from mmists_jax.forecaster import Forecaster

__all__ = ["Forecaster", "InputError"]

# JAX would otherwise take most of a GPU's memory before torch loads the backbone.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def __getattr__(name: str) -> Any:
    # Lazily, so that extraction and --help never import JAX.
    if name == "Forecaster":
        from mmists_jax.forecaster import Forecaster

        return Forecaster
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
