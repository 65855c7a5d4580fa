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
# A rarer category, such as a name or a record number, would identify individuals.
MIN_GROUP_COUNT = 5


class Static(pydantic.BaseModel, frozen=True):
    """The encoding of one static column, as fitted to the train split."""

    name: str
    categories: tuple[str, ...] | None = None  # None for a number
    center: float = 0.0
    scale: float = 1.0

    @staticmethod
    def fit(
        name: str, values: Shaped[np.ndarray, " records"], groups: Shaped[np.ndarray, " records"]
    ) -> "Static":
        """Fits the encoding. `groups` holds each record's group, or else its id."""
        rows = pd.DataFrame({"value": values, "group": groups}).dropna()
        if values.dtype != object:
            center, spread = compute_center_and_spread(rows["value"].to_numpy())
            if rows["group"].nunique() < MIN_GROUP_COUNT:  # a mean and spread would reveal them
                center, spread = (float(f"{number:.0e}") for number in (center, spread))
            return Static(name=name, center=center, scale=spread or 1.0)
        group_counts = rows.groupby("value")["group"].nunique()
        categories = tuple(sorted(group_counts.index[group_counts >= MIN_GROUP_COUNT]))
        if rare_count := len(group_counts) - len(categories):
            log.warning(
                f"Static column {name!r}: {rare_count:,} of {len(group_counts):,} categories "
                f"belong to fewer than {MIN_GROUP_COUNT} training ids. They count as unknown, and "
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
        """The number of features that `encode_values` gives."""
        return 2 if self.categories is None else len(self.categories)

    def encode_values(
        self, values: Shaped[np.ndarray, " records"]
    ) -> Float[np.ndarray, "records width"]:
        """All zeros for a blank, or a category that the run does not hold."""
        if self.categories is not None:
            return (values[:, None] == np.array(self.categories, object)).astype(float)
        transformed = np.arcsinh((values - self.center) / self.scale)
        return np.stack([np.nan_to_num(transformed), ~np.isnan(values)], axis=1)
