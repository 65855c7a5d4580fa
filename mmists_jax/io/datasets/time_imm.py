"""Time-IMM: six sets of a few long series each, with texts. Times run from an entity's first row.

Values keep their native units. The protocol's z-score, which has seen the test period, becomes the
table's `score_units` and nothing else.
"""

import collections
import functools
import io
from collections.abc import Iterator
from pathlib import Path, PurePath

import numpy as np
import pandas as pd

from mmists_jax.data.splits import split_by_window_order
from mmists_jax.data.table import Notes, Observations, Table
from mmists_jax.data.windows import build_windows_with_notes
from mmists_jax.io.datasets.benchmark import Benchmark, iterate_archive_members

# Each set's directory, and its unit of time.
SETS = {
    "CESNET": "1D", "ClusterTrace": "1h", "EPA-Air": "1D", "FNSPID": "1D", "GDELT": "1D",
    "RepoHealth": "1D",
}  # fmt: skip
SERIES = "time_series.csv"
TEXTS = "text.csv"
ARCHIVE = "time-imm.tar.gz"


def find_files(name: str, directory: Path) -> list[Path]:
    """Returns the series and text files of the set `name`, or else the published archive."""
    directory_patterns = [f"{prefix}{name}/processed" for prefix in ("", "*/", "*/*/")]
    if not {directory.resolve().name, directory.resolve().parent.name} & (SETS.keys() - {name}):
        directory_patterns = ["processed", ".", *directory_patterns]
    for pattern in directory_patterns:
        if series := sorted(directory.glob(f"{pattern}/*/{SERIES}")):
            found = [file for file in series if file.parent.parent == series[0].parent.parent]
            return found + [texts for file in found if (texts := file.with_name(TEXTS)).is_file()]
    return [*directory.glob(ARCHIVE), *sorted(directory.glob(f"*/{ARCHIVE}"))][:1]


def read_files(name: str, files: list[Path]) -> Table:
    """Reads the set `name`, with one record for each entity."""
    entities: dict[str, dict[str, pd.DataFrame]] = collections.defaultdict(dict)
    for path, content in _read_contents(name, files):
        entities[path.parent.name][path.name] = _parse_dated_rows(path, content)
    ids = sorted(entity for entity, frames in entities.items() if SERIES in frames)
    if not ids:
        raise ValueError(f"it has no {name}/processed/*/{SERIES}")
    # Entities order their columns differently, so they are matched by name.
    variables = list(dict.fromkeys(column for i in ids for column in entities[i][SERIES]))
    unit = pd.Timedelta(SETS[name])

    observations = []
    notes = []
    deviations = []
    ends = []
    for record, entity in enumerate(ids):
        series = entities[entity][SERIES].reindex(columns=variables).astype(np.float64)
        if series.empty or np.isinf(series.to_numpy()).any():
            raise ValueError(f"{entity}/{SERIES} is empty, or has an infinite value")
        start = series.index[0]
        # The protocol holds these times in float32, which decides the edges of windows.
        time = ((series.index - start) / unit).to_numpy(np.float32).astype(np.float64)
        deviation = series.std().to_numpy()
        # A column with one value has no z-score, and is dropped. Repeated times are kept.
        row, variable = np.nonzero(series.notna().to_numpy() & ~np.isnan(deviation))
        value = series.to_numpy()[row, variable]
        observations.append((np.full(len(row), record), time[row], variable, value))
        # Rounding gives some constants a deviation just above 0.
        deviations.append(np.where(series.max() > series.min(), deviation, 1.0))
        ends.append(time[-1])

        texts = entities[entity].get(TEXTS, series.iloc[:0, :1]).dropna()
        if texts.shape[1] != 1:
            raise ValueError(f"{entity}/{TEXTS} must have exactly one column of text")
        note_time = ((texts.index - start) / unit).to_numpy(np.float64)
        text = texts.iloc[:, 0].astype(str).to_numpy(object)
        notes.append((np.full(len(texts), record), note_time, text))
    return Table(
        tuple(ids),
        tuple(variables),
        Observations(*map(np.concatenate, zip(*observations, strict=True))),
        notes=Notes(*map(np.concatenate, zip(*notes, strict=True))),
        ends=np.array(ends),
        score_units=np.array(deviations),
    )


def _read_contents(name: str, files: list[Path]) -> Iterator[tuple[PurePath, bytes]]:
    patterns = [f"{name}/processed/*/{file_name}" for file_name in (SERIES, TEXTS)]
    for file in files:
        if file.name in (SERIES, TEXTS):
            yield file.absolute(), file.read_bytes()
        else:
            yield from iterate_archive_members(file, lambda path: any(map(path.match, patterns)))


def _parse_dated_rows(path: PurePath, content: bytes) -> pd.DataFrame:
    """A file's rows, indexed and ordered by their dates."""
    rows = pd.read_csv(io.BytesIO(content)).drop(columns="record_id", errors="ignore")
    if "date_time" in rows:
        dates = pd.to_datetime(rows.pop("date_time"), format="ISO8601", errors="coerce", utc=True)
        if dates.notna().all():
            return rows.set_axis(pd.DatetimeIndex(dates)).sort_index(kind="stable")
    raise ValueError(f"{path.parent.name}/{path.name} needs an ISO date_time in every row")


BENCHMARKS = {
    name.lower(): Benchmark(
        url="https://github.com/blacksnail789521/Time-IMM",
        files={f"{name}/processed": None},
        find=functools.partial(find_files, name),
        read=functools.partial(read_files, name),
        downloadable=False,
        cached=False,
        keeps_repeats=True,
        windows=build_windows_with_notes,
        split=split_by_window_order,
        scored_in="record units",
    )
    for name in SETS
}
