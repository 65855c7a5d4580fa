"""The prior's weights as a safetensors file, whose metadata says how they were made."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from mmists_jax.errors import InputError
from mmists_jax.runtime.filesystem import write_atomically

Parameters = dict[str, Any]


def write_arrays(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    with write_atomically(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, metadata))


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.get_tensors(), file.metadata() or {}
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} cannot be read as the prior's weights: {error}") from None
