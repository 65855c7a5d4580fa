"""`evaluate(by=...)` flags the groups that have changed, and few others."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.evaluation.monitoring.groups import score_groups
from mmists_jax.evaluation.monitoring.reference import fit_references
from tests.support.commands import call_main
from tests.support.tables import build_frame, build_ids

TIMES = pd.date_range("2025-05-05", periods=24 * 21, freq="h")
RECENT = TIMES[24 * 14]
SHIFTED = "unit-07"
NOISY = "unit-11"


def build_sensors():
    """Their levels and noise differ. After training, one shifts and one gets noisier."""
    random = np.random.default_rng(0)
    shape = 30, len(TIMES)
    noise = random.standard_t(6, shape) * random.lognormal(0, 0.25, (30, 1))
    noise[7, 24 * 18 :] += 10
    noise[11, 24 * 14 :] *= 8
    return build_frame(build_ids(30), TIMES, random.normal(50, 5, (30, 1)) + noise)


@pytest.fixture(scope="module")
def sensors():
    return build_sensors()


@pytest.fixture(scope="module")
def run(sensors, tmp_path_factory):
    path = tmp_path_factory.mktemp("monitored") / "run"
    options = {"history": "24h", "horizon": "6h", "split_by": "time"}
    forecaster = Forecaster(settings={"train.epochs": 0}, **options)
    forecaster.fit(sensors[sensors["time"] < RECENT], run=path)
    return path


@pytest.fixture(scope="module")
def recent(sensors):
    return sensors[sensors["time"] >= RECENT]


def test_flags_changed_sensors_and_few_healthy_ones(run, recent):
    groups = pd.DataFrame(Forecaster.load(run).evaluate(recent, by="id")["groups"])
    assert len(groups) == 30
    is_flagged = groups.set_index("id")["is_flagged"]
    assert is_flagged[[SHIFTED, NOISY]].all()
    assert is_flagged.drop([SHIFTED, NOISY]).mean() < 0.05


def test_periods_date_the_shift(run, recent):
    groups = pd.DataFrame(Forecaster.load(run).evaluate(recent, by=["id", "period"])["groups"])
    flagged = groups[groups["is_flagged"]]
    assert flagged.loc[flagged["id"] == SHIFTED, "period"].min() == "2025-05-23"
    assert NOISY in set(flagged["id"])
    assert groups.loc[~groups["id"].isin([SHIFTED, NOISY]), "is_flagged"].mean() < 0.02


def test_scores_match_evaluate(run, sensors):
    forecaster = Forecaster.load(run)
    result = forecaster.evaluate(sensors[sensors["time"] < RECENT], split="test", by="variable")
    (row,) = result["groups"]
    scores = result["per_variable"]["load"]
    scores["pinball"] *= forecaster.model.task.score_unit[0]
    for name in ("pinball", "coverage", "skill"):
        assert row[name] == pytest.approx(scores[name]) == row[f"held_out_{name}"]
    assert row["targets"] == scores["targets"]
    assert not row["is_flagged"]


def test_command_prints_flagged_groups_first(run, recent, tmp_path, capsys):
    recent.to_csv(tmp_path / "recent.csv", index=False)
    arguments = ["--run", run, "--data", tmp_path / "recent.csv", "--by", "id", "period"]
    call_main("mmists_jax.evaluate", *arguments, "--period", "1w")
    rows = capsys.readouterr().out.split("\n\n")[-2].splitlines()[1:3]
    assert {tuple(row.split()[:2]) for row in rows} == {
        (SHIFTED, "2025-05-19"),
        (NOISY, "2025-05-19"),
    }
    call_main("mmists_jax.evaluate", *arguments, "--period", "1mo", "--json")
    assert {row["period"] for row in json.loads(capsys.readouterr().out)["groups"]} == {
        "2025-05-01"
    }


@pytest.mark.slow
def test_report_shows_flagged_groups(run, recent, tmp_path):
    Forecaster.load(run).report(tmp_path / "page.html", recent, by="id")
    section = (tmp_path / "page.html").read_text().split("<h2>Monitoring</h2>")[1].split("<h2>")[0]
    assert "of 30 groups" in section
    assert section.index(SHIFTED) < section.index("<td></td>")  # the first row with no flag


def test_run_without_stored_scores_compares_groups_with_each_other(run, recent, tmp_path, caplog):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "held_out_scores.json").unlink()
    groups = Forecaster.load(copy).evaluate(recent, by="id")["groups"]
    assert "keeps no held-out scores" in caplog.text
    assert min(groups, key=lambda row: row["p_value"])["id"] in (SHIFTED, NOISY)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"by": "week"}, "by= takes some of 'id'"), ({"by": "id", "period": "1d"}, "add that to by=")],
)
def test_bad_grouping_is_rejected(run, recent, arguments, message):
    with pytest.raises(InputError, match=message):
        Forecaster.load(run).evaluate(recent, **arguments)


def draw_cells(random, id_count):
    """Errors whose size differs between ids, and between days for all ids at once."""
    record, block = np.divmod(np.arange(id_count * 12), 12)
    scale = random.lognormal(0, 0.6, id_count)[record]
    error = scale * random.lognormal(0, 0.3, 12)[block] * random.standard_t(4, (4, len(record)))
    cells = pd.DataFrame({"record": record, "block": block, "width": 3 * scale})
    cells = cells.assign(pinball=abs(error).mean(axis=0) / 3, sign=np.sign(error).mean(axis=0))
    unused = ["bias", "coverage", "squared_error", "last_value_error", "history_mean_error"]
    return cells.assign(variable="load", targets=4, history_count=9, **dict.fromkeys(unused, 1.0))


@pytest.mark.parametrize("key", ["record", "block"])
def test_healthy_groups_are_rarely_flagged(key):
    random = np.random.default_rng(0)
    flags = []
    for _ in range(20):
        references = fit_references(draw_cells(random, 6))
        cells = draw_cells(random, 40)
        flags.append(score_groups(cells, cells[[key, "variable"]], references)["is_flagged"])
    assert pd.concat(flags).mean() < 0.02
