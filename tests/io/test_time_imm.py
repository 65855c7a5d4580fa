import io
import shutil
import tarfile

import jax
import numpy as np
import pandas as pd
import pytest

from mmists_jax import InputError
from mmists_jax.config import load_config
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.splits import SPLITS
from mmists_jax.embeddings.spec import EmbeddingSpec
from mmists_jax.evaluation import metrics
from mmists_jax.io.datasets.registry import read_benchmark
from mmists_jax.io.reading import InputTables, read_histories
from mmists_jax.models.mmists.batching.batcher import Batcher
from mmists_jax.models.mmists.batching.layout import Layout
from mmists_jax.models.priors.architectures import get_weights_path, load_prior
from mmists_jax.models.priors.fitted_prior import FittedPrior
from mmists_jax.models.priors.statistics import compute_variable_statistics
from mmists_jax.models.priors.statistics_sources import TrainStatistics
from mmists_jax.preprocessing.dataset_builder import load_dataset, load_for_task
from mmists_jax.training.origin_shifts import OriginShifts
from tests.support.epochs import list_step_inputs

START = pd.Timestamp("2024-03-01 05:00")
# Each set's length of history, horizon and stride, and its unit in seconds.
PROTOCOL = {
    "GDELT": (14, 86400),
    "RepoHealth": (31, 86400),
    "FNSPID": (31, 86400),
    "ClusterTrace": (12, 3600),
    "CESNET": (7, 86400),
    "EPA-Air": (7, 86400),
}


def load_benchmark(name, path, **settings):
    return load_dataset(load_config([name], {"data.path": path} | settings).data)


def build_reference_windows(series, texts, length, unit):
    """One entity by the protocol's words: (split, start, z-scored history and targets, notes)."""
    series = series.assign(date_time=pd.to_datetime(series["date_time"]))
    series = series.sort_values("date_time", kind="stable")
    first = series["date_time"].min()
    time = ((series["date_time"] - first).dt.total_seconds() / unit).to_numpy(np.float32)
    z = series.drop(columns=["date_time", "record_id"])
    z = z.apply(lambda x: (x - x.mean()) / x.std() if x.std() else x - x.mean())
    z = z[sorted(z)].to_numpy()
    written = (pd.to_datetime(texts.dropna()["date_time"]) - first).dt.total_seconds().to_numpy()
    kept = []
    start = 0
    while start + 2 * length <= time.max():
        history = z[(start <= time) & (time < start + length)]
        targets = z[(start + length <= time) & (time < start + 2 * length)]
        notes = ((start <= written / unit) & (written / unit < start + length)).sum()
        if np.isfinite(history).any() and np.isfinite(targets).any() and notes:
            kept.append((start, history, targets, notes))
        start += length
    n = len(kept)
    return [((i >= n * 3 // 5) + (i >= n * 4 // 5), *window) for i, window in enumerate(kept)]


def assert_follows_protocol(data, files, length, unit):
    expected = [
        (entity, *window)
        for entity in sorted(files)
        for window in build_reference_windows(*files[entity], length, unit)
    ]
    samples = data.samples
    found = zip(
        [samples.table.ids[record] for record in samples.windows["record"]],
        data.split,
        samples.windows["origin"] - length,
        *(samples.count_rows(part) for part in ("history", "queries", "notes")),
        strict=True,
    )
    assert list(found) == [
        (entity, split, start, np.isfinite(history).sum(), np.isfinite(targets).sum(), notes)
        for entity, split, start, history, targets, notes in expected
    ]

    # Forecasting an entity's mean is forecasting a z-score of 0.
    validation = data["val"]
    queries = validation.gather_queries()
    means = np.array([files[i][0][list(data.task.variables)].mean() for i in samples.table.ids])
    point = means[validation.windows["record"][queries.sample], queries.variable]
    z = pd.DataFrame(np.concatenate([window[4] for window in expected if window[1] == 1]))
    result = metrics.score_forecasts(
        Forecasts(queries, point, np.tile(point[:, None], 3)), data.task
    )
    np.testing.assert_allclose(
        [result["mse"], result["mae"], result["pinball"]],
        [(z**2).mean().mean(), z.abs().mean().mean(), z.abs().mean().mean() / 2],
        rtol=1e-6,
    )


@pytest.fixture(scope="module")
def published(real_data):
    with tarfile.open(real_data / "time-imm" / "time-imm.tar.gz") as archive:
        return {m.name: archive.extractfile(m).read() for m in archive if m.isfile()}


@pytest.mark.parametrize("name", PROTOCOL)
def test_published_sets_follow_protocol(real_data, published, name):
    directories = {path.rpartition("/")[0] for path in published if f"{name}/processed/" in path}
    files = {
        directory.rpartition("/")[2]: [
            pd.read_csv(io.BytesIO(published[f"{directory}/{file}.csv"]))
            for file in ("time_series", "text")
        ]
        for directory in directories
    }
    assert_follows_protocol(
        load_benchmark(name.lower(), real_data / "time-imm"), files, *PROTOCOL[name]
    )


def generate_entities():
    """Repeated times, a gap, blank ends, and columns that are constant or hold one value."""
    random = np.random.default_rng(0)
    files = {}
    for entity, days, size in [("b", 140, 1000.0), ("a", 91, 1.0), ("short", 9, 1.0)]:
        day = np.sort(np.append(random.integers(1, 4 * days, 5 * days) / 4, [0, days]))
        day = day[(day < 28) | (day >= 36)]
        series = pd.DataFrame(
            {
                "date_time": START + pd.to_timedelta(day, "D"),
                "record_id": entity,
                "x": random.normal(5 * size, size, len(day)),
                "y": np.where(random.random(len(day)) < 0.5, random.normal(size=len(day)), np.nan),
                "flat": 3.0,
                "once": np.where(np.arange(len(day)) == 5, 1.0, np.nan),
            }
        )
        series.iloc[[0, -1], 2:] = np.nan
        written = np.setdiff1d(np.arange(-3, days, 2), np.arange(49, 56))
        texts = pd.DataFrame(
            {
                "date_time": START + pd.to_timedelta([*written, 50], "D"),
                "summary": [*(f"Day {n},\nof {entity}" for n in written), None],
                "record_id": entity,
            }
        )
        files[entity] = [series.iloc[::-1, :: -1 if entity == "b" else 1], texts[::-1]]
    return files


def write_entities(files, directory):
    for entity, tables in files.items():
        (own := directory / "data/CESNET/processed" / entity).mkdir(parents=True)
        for table, file in zip(tables, ("time_series.csv", "text.csv"), strict=True):
            table.to_csv(own / file, index=False)
    return directory


def test_generated_entities_follow_protocol(tmp_path):
    files = generate_entities()
    data = load_benchmark("cesnet", write_entities(files, tmp_path))
    assert_follows_protocol(data, files, *PROTOCOL["CESNET"])
    assert data.samples.gather_notes(0) == [
        (6, "Day 1,\nof a"),
        (4, "Day 3,\nof a"),
        (2, "Day 5,\nof a"),
    ]
    assert data.samples.table.observations.value.max() == files["b"][0]["x"].max()


def test_evaluate_uses_entity_units(tmp_path):
    files = generate_entities()
    config = load_config(["cesnet"], {"data.path": write_entities(files, tmp_path / "all")}).data
    other = {"b": files["b"]}
    data = load_for_task(
        config, load_dataset(config).task, InputTables(write_entities(other, tmp_path / "b"))
    )
    assert_follows_protocol(data, other, *PROTOCOL["CESNET"])


def test_constant_variable_uses_native_units(tmp_path):
    files = generate_entities()
    files["a"][0] = files["a"][0].assign(flat=0.1)
    table = read_benchmark("cesnet", write_entities(files, tmp_path))
    assert table.score_units[0, table.variables.index("flat")] == 1


def test_predict_keeps_repeated_times(tmp_path):
    config = load_config(
        ["cesnet"], {"data.path": write_entities(generate_entities(), tmp_path)}
    ).data
    rows = pd.DataFrame({"id": "a", "time": [1, 2, 2], "x": [1.0, 5.0, 3.0]})
    table = read_histories(config, InputTables(rows), load_dataset(config).task)
    assert table.observations.value.tolist() == [1, 5, 3]


def test_reader_finds_directory_or_archive(tmp_path, monkeypatch):
    root = write_entities(generate_entities(), tmp_path / "clone")
    shutil.copytree(root / "data/CESNET/processed/a", root / "data/GDELT/processed/other")
    packed = shutil.make_archive(tmp_path / "packed" / "time-imm", "gztar", root)
    monkeypatch.chdir(root / "data/CESNET/processed")
    data_paths = [root, root / "data", root / "data/CESNET", root / "data/CESNET/processed", "."]
    digests = {
        load_benchmark("cesnet", data_path).digest
        for data_path in [*data_paths, packed, tmp_path / "packed"]
    }
    assert len(digests) == 1
    assert [path.name for path in (tmp_path / "packed").iterdir()] == ["time-imm.tar.gz"]
    for name, data_path, message in [
        ("cesnet", root / "data/GDELT", "holds none of"),
        ("fnspid", packed, "has no FNSPID/processed"),
        ("cesnet", None, "does not download cesnet.*--data"),
    ]:
        with pytest.raises(InputError, match=message):
            load_benchmark(name, data_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("time_series.csv", "when,x\n2024-01-01,1\n", "a/time_series.csv needs an ISO date_time"),
        ("time_series.csv", "date_time,x\n2024-01-01,high\n", "'high'"),
        ("time_series.csv", "date_time,x\n2024-01-01,inf\n", "infinite"),
        ("time_series.csv", "date_time,x\n", "is empty"),
        ("text.csv", "date_time,title,body\n2024-01-01,a,b\n", "exactly one column of text"),
    ],
)
def test_reader_rejects_malformed_files(tmp_path, file, content, message):
    write_entities(generate_entities(), tmp_path)
    (tmp_path / "data/CESNET/processed/a" / file).write_text(content)
    with pytest.raises(InputError, match=message):
        read_benchmark("cesnet", tmp_path)


def test_short_stride_keeps_splits_disjoint(tmp_path):
    data = load_benchmark(
        "cesnet", write_entities(generate_entities(), tmp_path), **{"data.stride": 2}
    )
    train, val, test = (
        {row for start, stop in data[split].windows["queries"] for row in range(start, stop)}
        for split in SPLITS
    )
    assert train and val and test and not (train & val or val & test)


def test_training_inputs_ignore_test_period(tmp_path):
    config = load_config(["cesnet"])
    files = generate_entities()
    before = load_benchmark("cesnet", write_entities(files, tmp_path / "before"))
    for entity in ("a", "b"):
        windows = before["test"].windows
        series = files[entity][0].copy()
        day = windows["origin"][windows["record"] == "ab".index(entity)].min()
        series.loc[series["date_time"] >= START + pd.Timedelta(days=day), ["x", "y", "flat"]] *= 50
        files[entity][0] = series
    after = load_benchmark("cesnet", write_entities(files, tmp_path / "after"))

    def collect_inputs_and_scores(data):
        task = data.task
        train = data["train"]
        val = data["val"]
        prior = load_prior(get_weights_path(config))
        rows = data.select_training_rows()
        statistics = compute_variable_statistics(rows, len(task.variables), task.history)
        fitted_prior = FittedPrior(prior, TrainStatistics(statistics))
        shifts = OriginShifts(train, task, config.train, fitted_prior)
        val = fitted_prior.attach_forecasts(val, task)
        layout = Layout.fit(train, config.model, 8, 0)
        batcher = Batcher(task, config.model, layout, None, prior.hidden_width)
        spec = EmbeddingSpec(config.embed, "", task)
        queries = val.gather_queries()
        forecasts = Forecasts(queries, queries.value + 1, np.zeros((len(queries.time), 3)))
        seen = [
            task.model_dump_json(),
            list_step_inputs(shifts, batcher, None, config.train, 0),
            [
                batcher.build_batch(val[rows], layout, None)
                for layout, rows in batcher.plan_batches(val, None)
            ],
            [spec.build_sample_input(part, i) for part in (train, val) for i in range(len(part))],
            metrics.compute_capped_mse(forecasts, task, np.inf),
        ]
        return jax.tree.leaves(seen), metrics.compute_error_metrics(
            forecasts.point, forecasts.queries, task
        )["mse"]

    seen, score = collect_inputs_and_scores(before)
    seen_after, score_after = collect_inputs_and_scores(after)
    np.testing.assert_equal(seen, seen_after)
    assert score_after < score / 10
