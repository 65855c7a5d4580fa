import datetime

import pytest

from mmists_jax import InputError
from mmists_jax.config import list_shipped_configs, load_config
from mmists_jax.data.durations import parse_duration


@pytest.mark.parametrize("name", list_shipped_configs())
def test_config_round_trips_through_yaml(name, tmp_path):
    config = load_config([name])
    (tmp_path / "saved.yaml").write_text(config.to_yaml())
    assert load_config([tmp_path / "saved.yaml"]) == config != load_config()


def test_load_config_applies_overrides_in_order():
    config = load_config(["activity", "paper"], {"model.patch": 3, "train.learning_rate": "1e-4"})
    assert (config.data.benchmark, config.embed.tokens, config.train.mirror) == (
        "activity",
        "all",
        (),
    )
    assert (config.model.patch, config.train.learning_rate) == (3, 1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.epoch": 5}, "nearest is 'train.epochs'"),
        ({"train.epochs": -1}, "train.epochs = -1"),
        ({"train.epochs": 0, "model.prior": False}, "set model.prior=true"),
        ({"model.width": "wide"}, "model.width = 'wide'"),
        ({"model.width": 30, "model.heads": 4}, "must divide"),
    ],
)
def test_load_config_names_invalid_setting(settings, message):
    with pytest.raises(InputError, match=message):
        load_config([], settings)


def test_parse_yaml_runs_no_code(tmp_path):
    (tmp_path / "c.yaml").write_text("data: !!python/object/apply:os.getcwd []")
    with pytest.raises(InputError, match="not valid YAML"):
        load_config([tmp_path / "c.yaml"])


def test_config_serialises_python_values():
    data = load_config([], {"data.history": datetime.timedelta(hours=2), "data.targets": "HR"}).data
    assert (parse_duration(data.history, "", 1.0, True).length, data.targets) == (7200, ("HR",))


@pytest.mark.parametrize(
    ("text", "unit", "length"),
    [
        ("90min", 1, 5400),
        ("1h30min", 60, 90),
        ("7D", 3600, 168),
        ("2 weeks", 86400, 14),
        ("3", None, 3),
    ],
)
def test_parse_duration_converts_units(text, unit, length):
    assert parse_duration(text, "--history", unit, dates=False).length == length


@pytest.mark.parametrize(
    ("text", "unit", "dates", "message"),
    [
        ("6m", 1, True, "such as 90min"),
        ("24", 1, True, "needs a unit"),
        ("24h", None, False, "--time-unit"),
        ("-1", None, False, "positive"),
    ],
)
def test_parse_duration_rejects_ambiguous_text(text, unit, dates, message):
    with pytest.raises(InputError, match=message):
        parse_duration(text, "--history", unit, dates)


@pytest.mark.parametrize("settings", [{"embed.tau": 0.5}, {"embed.image": "line"}])
def test_prompt_setting_keeps_note_mode(settings):
    assert load_config(settings=settings).get_mllm_mode(has_notes=True) == "notes"


def test_mirror_with_prior_is_rejected():
    with pytest.raises(InputError, match=r"set model\.prior=false"):
        load_config(settings={"train.mirror": [["x"]]})
