"""The prior architectures, and loading a weights file as the one that it names."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from mmists_jax.config import Config
from mmists_jax.errors import InputError, format_names
from mmists_jax.models.priors.base import Prior
from mmists_jax.models.priors.long_context.context import ARCHITECTURE
from mmists_jax.models.priors.long_context.context_prior import LongContextPrior
from mmists_jax.models.priors.weights import read_arrays
from mmists_jax.models.priors.window_prior import WindowPrior

SHIPPED_WEIGHTS = Path(__file__).with_name("long_context.safetensors")
# Each builds a prior from a file's arrays and metadata.
ARCHITECTURES: dict[str, Callable[[dict[str, np.ndarray], dict[str, str]], Prior]] = {
    "window": WindowPrior,
    ARCHITECTURE: LongContextPrior,
}
# The first prior's files predate the "architecture" key.
UNNAMED_ARCHITECTURE = "window"


def get_weights_path(config: Config) -> Path:
    """Returns the weights file that a new run with these settings starts from."""
    return Path(config.model.prior_weights or SHIPPED_WEIGHTS)


def load_prior(path: Path) -> Prior:
    """Returns the prior in a safetensors file, by the "architecture" in its metadata."""
    arrays, metadata = read_arrays(path)
    if not {"architecture", "command"} & metadata.keys():
        raise InputError(f"{path} holds no weights from `python -m mmists_jax.pretrain`")
    name = metadata.get("architecture", UNNAMED_ARCHITECTURE)
    if name not in ARCHITECTURES:
        raise InputError(
            f"{path} has the prior architecture {name!r}, and this mmists has "
            f"{format_names(ARCHITECTURES)}; upgrade mmists"
        )
    return ARCHITECTURES[name](arrays, metadata)
