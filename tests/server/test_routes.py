"""The routes, over a real socket."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.server import listening, schemas
from mmists_jax.server.examples import ExampleBuilder
from mmists_jax.server.routes import ROUTES
from mmists_jax.server.served_model import ServedModel
from tests.support.commands import run_command
from tests.support.servers import serve_in_thread
from tests.support.tables import HOURS, build_frame

TABLE = build_frame([2**60 + 1, 7], HOURS[:20].tz_localize("UTC"))
ROWS = TABLE.astype({"time": str}).to_dict("records")
QUERY = {"id": 7, "time": "2025-05-05T21:00Z"}


@pytest.fixture(scope="module")
def model():
    """It is not warmed up, so that only the programs that a test runs are compiled."""
    forecaster = Forecaster.load_pretrained(horizon="6h")
    example = ExampleBuilder.for_pretrained(forecaster.config.data).build_example()
    return ServedModel(forecaster, "pretrained", example)


@pytest.fixture(scope="module")
def client(model):
    with serve_in_thread(lambda: model) as running:
        yield running


@pytest.mark.parametrize(
    ("method", "key", "options"),
    [
        ("predict", "forecasts", {"every": "2h", "quantiles": [0.3], "thresholds": {"load": 50}}),
        ("predict", "forecasts", {"at": [QUERY], "origin": "2025-05-05T18:00Z"}),
        ("predict_aggregate", "forecasts", {"every": "1h", "statistic": "max"}),
        ("sample_paths", "paths", {"every": "3h", "path_count": 4, "seed": 2}),
        ("impute", "forecasts", {"every": "90min"}),
        ("detect_anomalies", "readings", {"causal": True}),
    ],
)
def test_route_gives_python_numbers(client, model, method, key, options):
    status, body = client.send(f"/{method}", {"rows": ROWS, **options})
    assert status == 200
    expected = getattr(model.forecaster, method)(TABLE, **options)
    actual = pd.DataFrame(body[key])
    for name in expected.select_dtypes("datetimetz"):
        actual[name] = pd.to_datetime(actual[name], format="ISO8601")
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_exact=True)


def test_openapi_examples_work(client):
    paths = client.send("/openapi.json")[1]["paths"]
    for route in ROUTES:
        content = paths[f"/{route.method}"]["post"]["requestBody"]["content"]
        status, body = client.send(f"/{route.method}", content["application/json"]["example"])
        assert status == 200 and body[route.result_key]


def test_concurrent_requests_get_own_warnings_and_log_nothing(client, caplog):
    def list_warnings(index):
        rows = [{"id": f"ward-{index}", "time": QUERY["time"], "variable": "load"}] * (index % 2)
        return client.send("/predict", {"rows": ROWS + rows, "every": "6h"})[1]["warnings"]

    with caplog.at_level(logging.INFO, "mmists"), ThreadPoolExecutor(8) as pool:
        results = list(pool.map(list_warnings, range(16)))
    for index, warnings in enumerate(results):
        assert [text.endswith(f"'ward-{index}'.") for text in warnings] == [True] * (index % 2)
    assert not caplog.text


def test_unexpected_error_logs_no_cell(client, monkeypatch, caplog):
    monkeypatch.setattr(Forecaster, "predict", lambda self, rows, **_: {}[rows[0]["id"]])
    assert client.send("/predict", {"rows": ROWS})[0] == 500
    assert "KeyError" in caplog.text and str(ROWS[0]["id"]) not in caplog.text


@pytest.mark.parametrize(
    "field", ["rows", "at", "origin", "notes", "static_table", "plot", "path", "encoding"]
)
@pytest.mark.parametrize("is_listed", [False, True])
def test_request_cannot_name_file(client, tmp_path, field, is_listed):
    path = tmp_path / "table.csv"
    (TABLE if field == "rows" else pd.DataFrame([QUERY])).to_csv(path, index=False)
    request = {"rows": ROWS} | ({} if field == "at" else {"every": "6h"})
    request[field] = [str(path)] if is_listed else str(path)
    status, body = client.send("/predict", request)
    assert status == 422 and body["detail"][0]["loc"][1] == field
    path.unlink()
    assert client.send("/predict", request) == (status, body)


@pytest.mark.parametrize(
    ("method", "fields", "field", "message"),
    [
        ("predict", {"every": "1y"}, "every", "beyond the model's horizon"),
        ("predict", {}, "at", "either at= or every="),
        ("predict", {"every": "1h", "quantiles": [2]}, "quantiles", "less than 1"),
        ("predict", {"every": "1h", "thresholds": {"flow": 1}}, "thresholds", "'flow'"),
        ("predict", {"at": [QUERY | {"time": "2030-01-01T00:00Z"}]}, "at", "horizon"),
        ("predict", {"every": "1h", "rows": [{"load": 1}]}, "rows", "no column 'time'"),
        ("predict", {"every": "1h", "time_column": "day"}, "rows", "no column 'day'"),
        ("predict", {"every": "1s"}, "every", "limit is 20,000"),
        ("predict", {"at": [QUERY] * 20_001}, "at", "limit is 20,000"),
        ("predict", {"rows": [{}] * 100_001}, "rows", "at most 100000"),
        ("predict", {"rows": [{f"key {n}": 1} for n in range(1001)]}, "rows", "1,000,000"),
        ("impute", {"every": "1s"}, "every", "limit is 20,000"),
        ("sample_paths", {"every": "1h", "path_count": 10**6}, "path_count", "10000"),
        ("sample_paths", {"every": "5min", "path_count": 10_000}, "every", "limit is 20,"),
    ],
)
def test_refusal_names_field(client, method, fields, field, message):
    status, body = client.send(f"/{method}", {"rows": ROWS} | fields)
    assert status == 422
    assert body["detail"][0]["loc"][1] == field
    assert message in body["detail"][0]["msg"]


def test_large_body_is_refused_before_it_is_sent(client):
    length = {"Content-Length": schemas.MAX_BODY_BYTE_COUNT + 1}
    assert client.send("/predict", b"{", **length)[0] == 413


def test_api_key_guards_every_post(model):
    with serve_in_thread(lambda: model, "secret") as client:
        assert client.send("/health") == (200, {"status": "ok", "model": "pretrained"})
        for route in ROUTES:
            for headers in ({}, {"Authorization": "Bearer guess"}):
                assert client.send(f"/{route.method}", {"rows": ROWS}, **headers)[0] == 401
        assert client.send("/predict", model.example, Authorization="Bearer secret")[0] == 200


def test_only_loopback_needs_no_key(monkeypatch):
    monkeypatch.setenv(listening.API_KEY_VARIABLE, " ")
    assert listening.read_api_key("127.0.0.1", is_waived=False) is None
    assert listening.read_api_key("0.0.0.0", is_waived=True) is None
    with pytest.raises(InputError, match="MMISTS_API_KEY"):
        listening.read_api_key("0.0.0.0", is_waived=False)
    monkeypatch.setenv(listening.API_KEY_VARIABLE, "secret")
    assert listening.read_api_key("0.0.0.0", is_waived=True) == "secret"


@pytest.mark.slow
def test_schemathesis_finds_no_fault(client, tmp_path):
    # A schema cannot say which tables are valid, so a request that matches it may still be refused.
    options = ["--exclude-checks", "positive_data_acceptance", "--max-examples", 15, "--seed", 0]
    options += ["--phases", "examples,fuzzing", "--suppress-health-check", "all"]
    url = f"http://127.0.0.1:{client.port}/openapi.json"
    result = run_command("schemathesis.cli", "run", url, *options, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert "Tested: 6" in result.stdout


@pytest.mark.slow
def test_model_of_events_warms_up():
    forecaster = Forecaster.load_pretrained(horizon="7d", events=["sales"], event_interval="1d")
    example = ServedModel.from_pretrained(forecaster).example
    assert len(forecaster.predict_aggregate(example["rows"], every=example["every"])) == 1
