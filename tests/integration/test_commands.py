import json
import logging
import shlex
import subprocess
import sys

import pandas as pd
import pytest

from mmists_jax import InputError
from tests.support.commands import assert_fails, call_main, run_command, to_options

COMMANDS = [
    "embed.extract",
    *(
        f"mmists_jax.{name}"
        for name in ("train", "evaluate", "predict", "backtest", "report", "export", "study")
    ),
    "mmists_jax.paths",
    "mmists_jax.aggregate",
    *(f"mmists_jax.{name}" for name in ("impute", "anomalies", "compute_embeddings")),
]


def list_imported_modules(module, *arguments):
    """Runs a command, and returns the top-level packages that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", module, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize("module", COMMANDS)
def test_help_imports_no_heavy_packages(module):
    assert not list_imported_modules(module, "--help") & {"jax", "torch", "numpy", "pydantic"}


def test_commands_run_from_extraction_to_forecasts(vitals, tiny_settings, tmp_path, caplog):
    table = tmp_path / "my table.csv"
    run = tmp_path / "run"
    out = tmp_path / "out.csv"
    vitals.rename(columns={"id": "Patient"}).to_csv(table, index=False)
    source = [
        "--data",
        table,
        "--id-column",
        "patient",
        "--history",
        "24h",
        "--horizon",
        "6h",
        "--store",
        tmp_path / "stores",
    ]
    source += [
        "--targets",
        "heart_rate,lactate",
        *to_options(tiny_settings),
    ]

    refused = run_command("mmists_jax.train", "--run", run, *source)
    assert_fails(refused, "no token store")
    assert not run.exists()
    advice = shlex.split(refused.stderr.rpartition("run: ")[2])
    assert "jax" not in list_imported_modules(*advice[2:])
    assert "torch" not in list_imported_modules("mmists_jax.train", "--run", run, *source)

    metrics = (run / "metrics.jsonl").read_text()
    assert [json.loads(line)["epoch"] for line in metrics.splitlines()] == [1, 2, 3]
    with caplog.at_level(logging.INFO, "mmists"):
        call_main("mmists_jax.train", "--run", run, *source)
    assert "is finished" in caplog.text
    with pytest.raises(InputError, match=r"train\.seed was 0"):
        call_main("mmists_jax.train", "--run", run, *source, "--set", "train.seed=1")
    assert (run / "metrics.jsonl").read_text() == metrics

    result = json.loads(
        run_command("mmists_jax.evaluate", "--run", run, "--split", "val", "--json").stdout
    )
    unblended = min(json.loads(line)["val_mse"] for line in metrics.splitlines())
    assert result["mse"] == pytest.approx(unblended, rel=0.05)
    assert set(result["per_variable"]) == {"heart_rate", "lactate"}

    predict = ["mmists_jax.predict", "--run", run, "--data", table, "--every", "3h"]
    assert "torch" not in list_imported_modules(
        *predict, "--out", out, "--no-mllm", "--plot", tmp_path / "out.png"
    )
    assert pd.read_csv(out).shape == (40 * 2 * 2, 9)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="is also an input"):
        call_main(*predict, "--out", table)

    next((tmp_path / "stores").glob("*/tokens.bin")).write_bytes(b"")
    with pytest.raises(InputError, match=r"python -m embed\.extract --config"):
        call_main("mmists_jax.report", "--run", run, "--out", tmp_path / "r.html")
    table.write_text(table.read_text().replace(",lactate,1.", ",lactate,2."))
    with pytest.raises(InputError, match="has changed since"):
        call_main("mmists_jax.evaluate", "--run", run)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("embed.extract --data absent.csv --history 1 --horizon 1", "absent.csv does not exist"),
        ("embed.extract --config activity --set embed.layr=3", "nearest is 'embed.layer'"),
        ("embed.extract --config actvity", "'activity'"),
        ("embed.extract", "--config"),
        ("mmists_jax.evaluate --run absent", "not a run directory"),
        ("mmists_jax.predict --run absent", "required"),
    ],
)
def test_commands_print_single_line_errors(arguments, message):
    result = run_command(*arguments.split())
    assert_fails(result, message)
    assert len(result.stderr.splitlines()) == 1
