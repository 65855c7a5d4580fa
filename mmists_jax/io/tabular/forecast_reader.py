"""A table of forecasts that another method made for an export's queries."""

import dataclasses
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped

from mmists_jax.config import DataConfig
from mmists_jax.data.samples import WindowSet
from mmists_jax.errors import InputError, format_names
from mmists_jax.io.tabular.files import Source, read_raw_table
from mmists_jax.io.tabular.numbers import MAX_MAGNITUDE, detect_decimal_mark, parse_numbers
from mmists_jax.io.tabular.raw_table import RawTable
from mmists_jax.runtime.ragged import RowIndices

# A time may differ by this fraction of the largest query time, to allow for rounding.
TIME_TOLERANCE = 0.01
_SAME_EXPORT = "export the run's own source, and score the --split that was forecast"


def read_forecasts(
    source: Source,
    samples: WindowSet,
    indices: Int[np.ndarray, " queries"],
    parsing_config: DataConfig,
    optional_columns: Sequence[str] = (),
) -> dict[str, Float[np.ndarray, " queries"]]:
    """The column `forecast` and any `optional_columns`, in the order of the samples' queries.

    The table's `query` column identifies each query by its value in `indices`.
    """
    # A raw table's header is found by its time column, but here the query is the row's key.
    keyed_config = dataclasses.replace(parsing_config, time_column="query")
    raw_table = read_raw_table(source, keyed_config, "the forecasts")
    hint = "--forecasts takes an export's queries, with a forecast for each"
    query, forecast = (raw_table.require_column(name, hint) for name in ("query", "forecast"))
    columns = {"forecast": forecast} | {
        name: column for name in optional_columns if (column := raw_table.find_column(name))
    }
    numeric_columns = [query, *columns.values(), *filter(None, [raw_table.find_column("time")])]
    mark = detect_decimal_mark(raw_table, numeric_columns, parsing_config)

    row_indices = pd.Index(parse_numbers(raw_table, query, mark)[0])
    position = pd.Index(indices * 1.0).get_indexer(row_indices)
    if (position < 0).any():
        problem = f"is not a query of the scored split; {_SAME_EXPORT}"
        raw_table.raise_cell_error(query, position < 0, problem)
    if (repeated := pd.Index(position).duplicated()).any():
        problem = "has a forecast in an earlier row too; keep one of them"
        raw_table.raise_cell_error(query, repeated, problem)
    _check_keys(raw_table, samples, position, mark)
    values = {name: parse_numbers(raw_table, column, mark)[0] for name, column in columns.items()}
    for name, column in columns.items():
        if np.isnan(values[name]).any():
            problem = f"is not a number within ±{MAX_MAGNITUDE:g}, and every query needs one"
            raw_table.raise_cell_error(column, np.isnan(values[name]), problem)
    if len(missing := np.delete(indices, position)):
        raise InputError(
            f"{raw_table.name} lacks {len(missing):,} of the split's {len(indices):,} queries: "
            f"{format_names(missing[:5])}{', ...' * (len(missing) > 5)}; every query needs a "
            "forecast"
        )
    order = np.argsort(position)
    return {name: column[order] for name, column in values.items()}


def _check_keys(raw_table: RawTable, samples: WindowSet, position: RowIndices, mark: str) -> None:
    """Different exports share query indices, so any key columns must match those of `samples`."""
    queries = samples.gather_queries()
    differing = {}
    if column := raw_table.find_column("sample"):
        expected = samples.windows["index"][queries.sample[position]]
        differing[column] = parse_numbers(raw_table, column, mark)[0] != expected
    if column := raw_table.find_column("time"):
        gap = parse_numbers(raw_table, column, mark)[0] - queries.time[position]
        differing[column] = ~(abs(gap) <= TIME_TOLERANCE * queries.time.max())
    for key, names, indices, normalise in [
        ("id", samples.table.ids, samples.windows["record"][queries.sample], _normalise_ids),
        ("variable", samples.table.variables, queries.variable, _normalise_names),
    ]:
        if column := raw_table.find_column(key):
            row_names = raw_table.read_categories(column)
            expected = normalise(names)[indices[position]]
            differing[column] = normalise(row_names.categories)[row_names.codes] != expected
    for column, differs in differing.items():
        if (faulty := differs & ~raw_table.find_blank_cells(column)).any():
            problem = f"is not this query's {column}; {_SAME_EXPORT}, or leave the column out"
            raw_table.raise_cell_error(column, faulty, problem)


def _normalise_names(names: Iterable[str]) -> Shaped[np.ndarray, " names"]:
    # A CSV export prefixes a name with a quote if a spreadsheet would parse it as a formula.
    return np.array([unicodedata.normalize("NFKC", name).lstrip("'") for name in names], object)


def _normalise_ids(ids: Iterable[str]) -> Shaped[np.ndarray, " ids"]:
    """Other programs write the id 007 back as 7 or 7.0, and true as TRUE."""
    text = pd.Series(_normalise_names(ids)).str.lower()
    number = pd.to_numeric(text, errors="coerce").astype(float)
    return np.where(number.notna(), number.map("{:.12g}".format), text).astype(object)
