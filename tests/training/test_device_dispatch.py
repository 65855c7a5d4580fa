"""Batches that are built on the device equal those that NumPy builds."""

import types

import jax
import numpy as np
import pandas as pd
import pytest
from tqdm import tqdm

from mmists_jax import Forecaster
from mmists_jax.config import load_config
from mmists_jax.data.levels import KNOT_LEVELS
from mmists_jax.data.samples import PriorForecasts, WindowSet
from mmists_jax.embeddings.release import Release
from mmists_jax.embeddings.store import ShuffledStore, States, TokenStore
from mmists_jax.embeddings.token_scaling import TokenScaling
from mmists_jax.models.mmists.batching.batcher import Batcher
from mmists_jax.models.mmists.batching.layout import Layout
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.runtime.ragged import compute_offsets
from mmists_jax.training import device_dispatch, loop
from mmists_jax.training.device_dispatch import DeviceDispatcher
from mmists_jax.training.dispatch import TargetSampling
from mmists_jax.training.origin_shifts import OriginShifts
from tests.support.commands import NO_PRIOR, SMALL
from tests.support.epochs import list_step_inputs

WIDTH = 3


def generate_table(random):
    """Unix times, series of very different magnitudes, an outlier, and one far denser id."""
    record = np.concatenate([random.integers(0, 12, 2500), np.full(6000, 12)])
    time = random.uniform(0, np.where(record < 12, 240, 30))
    variable = random.choice(["a", "b", "dose"], len(record), p=[0.75, 0.2, 0.05])
    value = (5 + np.sin(time) + random.normal(0, 0.1, len(record))) * 10.0 ** (record % 12 - 4)
    value[7] = 1e15
    time += 1.7e9
    return pd.DataFrame({"id": record, "time": time, "variable": variable, "value": value})


def write_store(directory, sample_count, random):
    lengths = random.integers(0, 4, sample_count)
    shared = random.normal(size=(2, WIDTH))
    origin = {"fingerprint": "", "backbone": "", "release": Release(revision=None, digest="")}
    store = TokenStore.create(directory, lengths, shared, **origin)
    for index, length in enumerate(lengths):
        age = random.choice([np.nan, 2.0], length)
        store.write_sample(index, States(random.normal(size=(length, WIDTH)), age))
    return ShuffledStore(directory, 0)


def attach_random_prior(samples, task):
    offsets = compute_offsets(samples.count_rows("queries"))
    windows = samples.windows.copy()
    windows["prior_row"] = offsets[:-1]
    random = np.random.default_rng(0)
    knots, hidden = (random.random((offsets[-1], n)) for n in (len(KNOT_LEVELS), WIDTH))
    flags = np.ones(len(knots), bool)
    tails = np.zeros((len(knots), 5))
    prior = PriorForecasts(knots, hidden.astype(np.float16), knots[:, 0], flags, ~flags, tails)
    return WindowSet(samples.table, samples.target_rows, windows, prior)


@pytest.mark.parametrize("is_resident", [True, False])
def test_device_batches_equal_host_batches(is_resident, tmp_path, monkeypatch):
    monkeypatch.setattr(device_dispatch, "MAX_RESIDENT_FRACTION", int(is_resident))
    if not is_resident:
        monkeypatch.setattr(device_dispatch, "MAX_CONCURRENT_ROW_COUNT", 1)
    random = np.random.default_rng(0)
    settings = {
        "data.history": "20",
        "data.horizon": "8",
        "data.stride": "8",
        "data.periods": ["6"],
    }
    settings |= {"data.known_future": ["dose"], "model.max_points": 6, "train.mirror": [["b"]]}
    settings |= NO_PRIOR  # `train.mirror` requires it
    config = load_config([], settings)
    dataset = load_dataset(config.data, generate_table(random))
    samples = dataset.samples
    store = write_store(tmp_path, len(dataset.samples), random)
    layout = Layout.fit(samples, config.model, 8, 5)
    assert is_resident or not layout.can_hold(samples, config.model).all()
    if is_resident:  # one shape, to compile less
        samples = samples[layout.can_hold(samples, config.model)]
    scaling = TokenScaling.fit(store, np.arange(len(samples)))
    batcher = Batcher(dataset.task, config.model, layout, scaling, WIDTH)
    prior = types.SimpleNamespace(attach_forecasts=attach_random_prior)
    shifts = OriginShifts(samples, dataset.task, config.train, prior, 2)
    arguments = (shifts, batcher, store, config.train, 0)
    sampling = TargetSampling(np.arange(1.0, 4), 30)

    expected = list_step_inputs(*arguments, sampling=sampling)
    actual = list_step_inputs(*arguments, DeviceDispatcher, sampling)
    assert sum(batch.tokens.is_note.sum() for batch, _ in expected) > 0
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3, strict=True)


@pytest.mark.slow
def test_epoch_reads_nothing_from_device_before_its_end(vitals, monkeypatch):
    events = []
    run_steps = loop.Trainer.run_steps
    array_type = type(jax.numpy.zeros(1))

    def record_events(trainer, stacks, bar):
        def iterate_stacks():
            for stack in stacks:
                events.append("stack")
                yield stack

        with monkeypatch.context() as patch:
            for name in ("__array__", "__float__", "__int__", "__bool__"):
                read = getattr(array_type, name)
                record = lambda *a, read=read, **k: events.append("read") or read(*a, **k)  # noqa: E731
                patch.setattr(array_type, name, record)
            return run_steps(trainer, iterate_stacks(), tqdm(disable=True))

    monkeypatch.setattr(loop, "choose_dispatcher", lambda devices: DeviceDispatcher)
    monkeypatch.setattr(loop.Trainer, "run_steps", record_events)
    settings = SMALL | NO_PRIOR | {"train.epochs": 1, "train.batch_size": 4}
    Forecaster(history="24h", horizon="6h", mllm=False, settings=settings).fit(vitals)
    assert events.count("stack") > loop.PREFETCH_COUNT + 1 and "read" in events
    assert "stack" not in events[events.index("read") :]
