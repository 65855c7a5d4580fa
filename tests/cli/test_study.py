import dataclasses
import shutil

import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.cli.studies import execution, figure, results
from mmists_jax.cli.studies.execution import run_study
from mmists_jax.cli.studies.grid import expand_study_grid
from mmists_jax.preprocessing.dataset_builder import load_dataset
from tests.support.commands import assert_fails, run_command
from tests.support.processes import start_command, wait_for_exit, wait_until


@pytest.mark.slow
def test_study_resumes_after_kill(source, fitted, tmp_path):
    out = tmp_path / "study"
    study = ["mmists_jax.study", *source, "--out", out, "--seeds", 0, 1]
    study += ["--variants", "default", "shuffled", "--store", tmp_path / "stores"]
    stored = fitted.load_evaluation_data(split="all").stores.notes.store.directory
    own = shutil.copytree(stored, tmp_path / "stores" / stored.name)
    with start_command(*study) as process:
        wait_until((out / "runs/default,seed=1/run.json").exists, process)
    first = (out / "runs/default,seed=0/metrics.jsonl").read_text()
    with start_command(*study) as process:
        wait_for_exit(process)
    assert (out / "runs/default,seed=0/metrics.jsonl").read_text() == first
    assert list(own.parent.iterdir()) == [own]  # all share the store that `fitted` made

    default, shuffled = pd.read_csv(out / "results.csv").itertuples()
    other = Forecaster.load(out / "runs/default,seed=1")
    seeds = pd.Series([fitted.evaluate()["mse"], other.evaluate()["mse"]])
    assert (default.mse, default.mse_std) == pytest.approx((seeds.mean(), seeds.std()), rel=1e-3)
    assert shuffled.mse != default.mse
    assert shuffled.difference_estimate == pytest.approx(shuffled.mse - default.mse, abs=1e-4)
    assert shuffled.difference_low < shuffled.difference_estimate < shuffled.difference_high

    drawn = (out / "results.png").read_bytes()
    (out / "results.png").unlink()
    results.redraw_figure(out / "results.csv")
    assert (out / "results.png").read_bytes() == drawn


def test_study_continues_after_divergence(fitted, source, tmp_path):
    files = {"data.path": source[1], "data.notes": source[3]}
    settings = fitted.config.to_settings() | files
    del settings["train.seed"]
    arms = expand_study_grid([], settings, [], ["default"], ["train.learning_rate=1e30,0.008"])
    late_mistake = expand_study_grid(
        [], settings | {"data.path": "absent.csv"}, [], ["default"], []
    )
    with pytest.raises(InputError, match="does not exist"):
        run_study(arms + late_mistake, [0], tmp_path, None, None)
    table = pd.read_csv(tmp_path / "results.csv")
    assert table["mse"].isna().tolist() == [True, False]
    assert set(table["split"]) == {"val"}
    assert "1.000000e+30" in results.format_results(table)


def test_study_compares_arms_with_same_targets(fitted, vitals):
    def targets(**options):
        data = load_dataset(dataclasses.replace(fitted.config.data, **options), vitals)
        return execution._compute_target_digest(
            data["val"], data["val"].gather_queries(), data.task
        )

    assert targets() == targets(history="12h") != targets(targets=("lactate",))


def test_plan_orders_settings_variant_and_grid():
    settings = {"embed.note_tokens": 128, "model.width": 16}
    default, other = expand_study_grid(
        ["gdelt"], settings, [], ["default", "no-notes+large"], ["model.heads=8"]
    )
    assert (default.config.embed.note_tokens, default.config.model.width) == (128, 16)
    assert (other.config.embed.note_tokens, other.config.model.width) == (0, 48)
    assert other.config.model.heads == 8


def test_plan_crosses_sources_variants_and_grid(tmp_path):
    variants = ["default", "paper+no-qbe"]
    grid = ["model.width=16,64"]
    arms = expand_study_grid([], {"train.epochs": 2}, ["activity", "physionet"], variants, grid)
    assert len({arm.get_run_directory(tmp_path, 0) for arm in arms}) == 8
    assert arms[-1].labels == {"source": "physionet", "variant": variants[1], "model.width": "64"}
    model = arms[-1].config.model
    train = arms[-1].config.train
    assert (model.width, model.patch, model.qbe_layers, train.epochs) == (64, 1, 0, 2)


@pytest.mark.parametrize(
    ("variants", "grid", "message"),
    [
        (["default", "no-mlm"], [], "'no-mllm'"),
        (["default"], ["model.width"], "NAME=VALUES"),
        (["default"], ["model.width=16,wide"], "model.width = 'wide'"),
        (["default"], ["model.width=16", "model.width=64"], "one --grid"),
        (["default"], ["train.seed=0,1"], "--seeds"),
    ],
)
def test_plan_rejects_invalid_options(variants, grid, message):
    with pytest.raises(InputError, match=message):
        expand_study_grid(["activity"], {}, [], variants, grid)


def test_draw_study_chooses_figure_type():
    def get_first_axes(diverged=(), **columns):
        table = pd.MultiIndex.from_product(columns.values(), names=list(columns)).to_frame(False)
        table = table.assign(split="test", mse=range(1, len(table) + 1), mse_std=0.1)
        table["mse"] = table["mse"].mask(table.index.isin(diverged))
        return figure.draw_study(table.assign(epoch_seconds=1, weights=1)).axes[0]

    radar = get_first_axes(source=list("abc"), variant=["default", "no-mllm"])
    assert list(radar.lines[1].get_ydata()) == [2, 4 / 3, 6 / 5, 2]
    radar = get_first_axes([0], source=list("abc"), variant=["default", "no-mllm"])
    assert "fraction of no-mllm's" in radar.get_title()
    assert list(radar.lines[0].get_ydata()[1:3]) == [3 / 4, 5 / 6]
    grid = get_first_axes(
        source=["a"], variant=["default"], **{"x.y": ["2", "10"], "x.z": list("ab")}
    )
    assert grid.images[0].get_array().tolist() == [[1, 2], [3, 4]]
    dots = get_first_axes(source=["a"], variant=["default", "large"])
    assert [label.get_text() for label in dots.get_yticklabels()] == ["default", "large"]


def test_study_overwrites_no_results(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match="is not a study's"):
        run_study(
            expand_study_grid(["activity"], {}, [], ["default"], []), [0], tmp_path, None, None
        )


def test_redraw_rejects_other_tables(tmp_path):
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    assert_fails(
        run_command("mmists_jax.study", "--redraw", tmp_path / "other.csv"), "study's table"
    )
