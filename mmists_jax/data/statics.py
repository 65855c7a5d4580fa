"""Columns that hold one value for each id, as model inputs."""

import logging

import numpy as np
import pandas as pd
import pydantic
from jaxtyping import Float, Shaped

from mmists_jax.data.scaling import compute_center_and_spread
from mmists_jax.errors import InputError

log = logging.getLogger("mmists")

MAX_CATEGORIES = 1000
# A rarer category, such as a name or a record number, would identify its owners.
MIN_OWNER_COUNT = 5


class Static(pydantic.BaseModel, frozen=True):
    name: str
    categories: tuple[str, ...] | None = None  # None for a number
    center: float = 0.0
    scale: float = 1.0

    @staticmethod
    def fit(
        name: str, values: Shaped[np.ndarray, " records"], owners: Shaped[np.ndarray, " records"]
    ) -> "Static":
        """`owners` are the records' ids, or their groups."""
        rows = pd.DataFrame({"value": values, "owner": owners}).dropna()
        if values.dtype != object:
            center, spread = compute_center_and_spread(rows["value"].to_numpy())
            if rows["owner"].nunique() < MIN_OWNER_COUNT:  # a mean and spread would reveal them
                center, spread = (float(f"{number:.0e}") for number in (center, spread))
            return Static(name=name, center=center, scale=spread or 1.0)
        owner_counts = rows.groupby("value")["owner"].nunique()
        categories = tuple(sorted(owner_counts.index[owner_counts >= MIN_OWNER_COUNT]))
        if rare_count := len(owner_counts) - len(categories):
            log.warning(
                f"Static column {name!r}: {rare_count:,} of {len(owner_counts):,} categories "
                f"belong to fewer than {MIN_OWNER_COUNT} training ids. They count as unknown, and "
                "are not saved in the run."
            )
        if len(categories) > MAX_CATEGORIES:
            raise InputError(
                f"static column {name!r} has {len(categories):,} categories, and the limit is "
                f"{MAX_CATEGORIES:,}; group them, or move it from --static to --ignore"
            )
        return Static(name=name, categories=categories)

    @property
    def width(self) -> int:
        return 2 if self.categories is None else len(self.categories)

    def encode_values(
        self, values: Shaped[np.ndarray, " records"]
    ) -> Float[np.ndarray, "records width"]:
        """All zeros for a blank, or a category that the run does not hold."""
        if self.categories is not None:
            return (values[:, None] == np.array(self.categories, object)).astype(float)
        squashed = np.arcsinh((values - self.center) / self.scale)
        return np.stack([np.nan_to_num(squashed), ~np.isnan(values)], axis=1)
