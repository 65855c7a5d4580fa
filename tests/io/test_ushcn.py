import numpy as np
import pandas as pd
import pytest

from mmists_jax import InputError
from mmists_jax.config import load_config
from mmists_jax.data.splits import SPLITS
from mmists_jax.evaluation import metrics
from mmists_jax.io.datasets.registry import read_benchmark
from mmists_jax.models.mmists.features import seasonality
from mmists_jax.preprocessing.dataset_builder import load_dataset

STATIONS = 1114
VALUES, MASKS = ([f"{kind}_{k}" for k in range(5)] for kind in ("Value", "Mask"))


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """A file of the published one's format and size, and its data set."""
    random = np.random.default_rng(0)
    mask = random.random((STATIONS, 2001, 5)) < 0.034
    mask[0, ::125, 0] = True  # on the edges of windows, and at the very end
    mask[1, 1600:] = False  # a station that stops early
    station, step = np.nonzero(mask.any(axis=2))
    rows = pd.DataFrame(
        {"ID": station * 1.0, "Time": (23000 + step) * 0.1 - 2300 - 1e-13 * (step > 0)}
    )
    rows[VALUES] = (random.normal(0, 3, (len(rows), 5)) * mask[station, step]).round(3)
    rows[MASKS] = mask[station, step] * 1.0
    directory = tmp_path_factory.mktemp("ushcn")
    rows.sample(frac=1, random_state=0).to_csv(
        directory / "small_chunked_sporadic.csv", index=False
    )
    return rows, load_dataset(load_config(["ushcn"], {"data.path": directory}).data)


def test_stations_have_24_windows_and_one_split(generated):
    _, data = generated
    assert [len(data[split]) for split in SPLITS] == [16032, 5352, 5352]
    assert data.samples.table.ids == tuple(map(str, range(STATIONS)))
    tested = np.random.RandomState(42).permutation(STATIONS)[:223]
    assert set(data["test"].windows["record"]) == set(tested)


@pytest.mark.parametrize("station", [0, 1, STATIONS - 1])
def test_windows_match_protocol(generated, station):
    rows, data = generated
    rows = rows[rows["ID"] == station]
    months = np.float32(rows["Time"]) * np.float32(48) / np.float32(200)
    for start in range(24):
        inside = (months >= start) & ((months < start + 25) | (start == 23))
        sample = data.samples[24 * station + start :][:1]
        for found, own in [
            (sample.gather_histories(), rows[inside & (months - start < 24)]),
            (sample.gather_queries(), rows[inside & (months - start >= 24)]),
        ]:
            expected = own[VALUES].to_numpy()[own[MASKS].to_numpy() == 1]
            np.testing.assert_array_equal(np.sort(found.value), np.sort(expected))


def test_errors_use_file_units(generated):
    _, data = generated
    queries = data["val"].gather_queries()
    assert metrics.compute_error_metrics(queries.value + 2, queries, data.task)[
        "mse"
    ] == pytest.approx(4)


def test_calendar_encodes_season(generated):
    _, data = generated
    days = np.array([0, 365.25 / 2, 3 * 365.25])
    months = days * 2500 / (51 * 365.25) * 48 / 200
    start, opposite, again = seasonality.encode_calendar(months, data.task.periods)
    np.testing.assert_allclose(again, start, atol=0.01)
    assert abs(opposite - start).max() > 1.9


def test_reader_accepts_published_format(real_data):
    rows = read_benchmark("ushcn", real_data / "ushcn" / "sample.csv").observations
    assert rows.value[np.isclose(rows.time, 180.3 * 0.24)] == pytest.approx([-0.3057002267300792])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ID,Time,Value_0\n0,1,1\n", "a Mask for each Value"),
        ("ID,Time,Value_0,Mask_0\n", "no observation"),
        ("ID,Time,Value_0,Mask_0\n0,1,,1\n", "blank or infinite"),
        ("ID,Time,Value_0,Mask_0\n0,1,1\n", "neither 0 nor 1"),
        ("ID,Time,Value_0,Mask_0\n0,2300,1,1\n", "between 0 and 200"),
    ],
)
def test_reader_rejects_malformed_files(tmp_path, content, message):
    (tmp_path / "file.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_benchmark("ushcn", tmp_path / "file.csv")
