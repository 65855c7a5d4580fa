import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx

from mmists_jax.config import load_config
from mmists_jax.data.histories import Histories, Queries
from mmists_jax.data.samples import NO_TOKENS
from mmists_jax.embeddings.release import Release
from mmists_jax.embeddings.store import States, TokenStore
from mmists_jax.embeddings.token_scaling import TokenScaling
from mmists_jax.models.mmists.batching.batcher import Batcher
from mmists_jax.models.mmists.batching.layout import Layout
from mmists_jax.models.mmists.features.seasonality import remove_seasons
from mmists_jax.models.mmists.inputs import QueryList
from mmists_jax.models.mmists.mmists import MMISTS
from mmists_jax.models.mmists.network import Network
from mmists_jax.models.priors.architectures import SHIPPED_WEIGHTS, load_prior
from mmists_jax.models.priors.fitted_prior import FittedPrior
from mmists_jax.models.priors.statistics import compute_variable_statistics
from mmists_jax.models.priors.statistics_sources import TrainStatistics
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.training.loss import LossWeights, compute_loss
from mmists_jax.training.objective import PINBALL_WEIGHT, PINBALL_WEIGHT_WITH_PRIOR
from mmists_jax.training.origin_shifts import OriginShifts
from mmists_jax.training.target_sampling import draw_targets
from tests.support import reference
from tests.support.epochs import list_step_inputs

WIDTH = 16
HEADS = 2
VARIABLES = 5
MLLM_WIDTH = 12
SETTINGS = {
    "data.history": 20,
    "data.horizon": 5,
    "data.stride": 5,
    "model.width": WIDTH,
    "model.qbe_layers": 2,
    "model.members": 1,
}


@dataclasses.dataclass
class Setup:
    """A model with random weights on ragged data, in which some histories are empty."""

    configs: list
    settings: dict = dataclasses.field(default_factory=dict)

    def build(self, directory):
        random = np.random.default_rng(0)
        rows = 3000
        table = pd.DataFrame(
            {
                "id": random.integers(0, 40, rows),
                "time": random.uniform(0, 30, rows) + 60 * random.integers(0, 2, rows),
                "variable": random.choice(VARIABLES, rows, p=[0.7, 0.2, 0.05, 0.03, 0.02]),
                "value": random.normal(3, 2, rows),
            }
        )
        self.config = load_config(self.configs, SETTINGS | self.settings)
        self.data = load_dataset(self.config.data, table)
        self.samples = self.data.samples
        self.task = self.data.task
        self.prior_width = 0
        if self.config.model.prior:
            prior = load_prior(SHIPPED_WEIGHTS)
            rows = self.data.select_training_rows()
            statistics = compute_variable_statistics(rows, VARIABLES, self.task.history)
            self.prior = FittedPrior(prior, TrainStatistics(statistics))
            self.samples = self.prior.attach_forecasts(self.samples, self.task)
            self.prior_width = prior.hidden_width
        lengths = random.integers(2, 9, len(self.samples))
        release = Release(revision=None, digest="")
        store = TokenStore.create(
            directory,
            lengths,
            np.empty((0, MLLM_WIDTH)),
            fingerprint="",
            backbone="",
            release=release,
        )
        for number, length in enumerate(lengths):
            store.write_sample(
                number, States(random.normal(1, 3, (length, MLLM_WIDTH)), np.full(length, np.nan))
            )
        self.store = TokenStore.open_verified_store(directory)
        self.network = self.build_network(8)
        self.weights = self.network.initial + random.normal(
            0, 0.1, self.network.initial.shape
        ).astype(np.float32)
        self.w = self.network.to_arrays(self.weights)
        return self

    def build_network(self, size):
        layout = Layout.fit(self.samples, self.config.model, size, 8)
        scaling = TokenScaling.fit(self.store, np.arange(len(self.samples)))
        return Network(Batcher(self.task, self.config.model, layout, scaling, self.prior_width), 0)

    def compute_gradient(self, samples):
        batcher = self.network.batcher
        batch, targets = batcher.build_batch(samples, batcher.layout, self.store)
        weights = LossWeights.fit(self.samples, np.ones(VARIABLES), 8)
        pinball_weight = PINBALL_WEIGHT_WITH_PRIOR if self.config.model.prior else PINBALL_WEIGHT
        if not hasattr(self, "_gradient"):
            self._gradient = jax.jit(
                jax.grad(
                    lambda w, b, t: compute_loss(
                        self.network.apply_model(w, b),
                        t,
                        weights,
                        self.config.train,
                        pinball_weight,
                    )
                )
            )
        return self.network.unflatten_weights(
            np.asarray(self._gradient(self.weights[0], batch, targets))
        )


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    return Setup(["paper"]).build(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    return Setup([], {"model.max_points": 16}).build(tmp_path_factory.mktemp("store"))


@pytest.fixture(params=["paper", "default"])
def model_setup(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def model(paper):
    return paper.network.build_model(jnp.asarray(paper.weights[0]))


def draw_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def call_jitted(part, *arguments):
    return nnx.jit(lambda part, *arguments: part(*arguments))(part, *arguments)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-5)


def test_time_embedding_matches_reference(paper, model):
    times = np.linspace(-1, 1, 500, dtype=np.float32)
    assert_close(call_jitted(model.time_embedding, times), reference.embed_time(paper.w, times))


@pytest.mark.parametrize("observed", [0, 1, 4])
def test_temporal_encoder_ignores_padding(paper, model, observed):
    times = draw_normal(6)
    values = draw_normal(6, 2)
    mask = np.arange(6) < observed
    values[:observed, 1] = 1
    phi = reference.embed_time(paper.w, times).astype(np.float32)
    inputs = paper.w["variable_embedding"][2], phi, values, mask
    (actual,) = call_jitted(model.temporal_encoder, *(array[None] for array in inputs))
    assert_close(actual, reference.encode_history(paper.w, 2, times[mask], values[mask, 0]))


def test_variable_encoder_matches_reference(paper, model):
    h = draw_normal(VARIABLES, WIDTH)
    assert_close(
        call_jitted(model.variable_encoder, h), reference.encode_variables(paper.w, h, HEADS)
    )


def test_qbe_ignores_padding(paper, model):
    tokens = draw_normal(9, MLLM_WIDTH)
    time_embedding = draw_normal(9, WIDTH)
    assert_close(
        call_jitted(model.qbe, tokens, time_embedding, np.arange(9) < 6),
        reference.apply_qbe(paper.w, tokens[:6], HEADS, time_embedding[:6]),
    )


def test_alignment_matches_reference(paper, model):
    h_ists, h_mm = draw_normal(2, VARIABLES, WIDTH)
    aligned, weights = call_jitted(model.alignment, h_ists, h_mm)
    assert_close(aligned, reference.apply_alignment(paper.w, h_ists, h_mm, HEADS))
    assert_close(weights.sum(axis=1), 1)


def test_gate_matches_reference(paper, model):
    assert_close(
        call_jitted(model.gate, draw_normal(VARIABLES, 4)),
        reference.compute_gate(paper.w, draw_normal(VARIABLES, 4))[:, 1],
    )


def test_predictor_matches_reference(paper, model):
    h = draw_normal(VARIABLES, WIDTH)
    times = draw_normal(7)
    cell = np.array([0, 4, 4, 2, 1, 0, 3])
    queries = QueryList(
        cell, times, np.zeros((7, 0), np.float32), np.ones(7, np.float32), np.zeros(7, np.float32)
    )
    phi = reference.embed_time(paper.w, times).astype(np.float32)
    point, quantiles = call_jitted(model.predictor, h, phi, np.zeros((VARIABLES, 0)), queries)
    assert_close(point, reference.apply_predictor(paper.w, h[cell], times))
    assert (np.diff(quantiles) > 0).all()


def test_paper_model_matches_reference(paper):
    samples = paper.samples[:30]
    scaling = paper.task.scaling
    tokens = paper.network.batcher.token_scaling
    assert len(paper.network.batcher.layout.lengths) > 1
    forecasts = paper.network.compute_forecasts(paper.weights, samples, paper.store)
    rows = samples.table.observations
    for i, window in enumerate(samples.windows):
        past, future = (
            rows.select_rows(np.arange(*window[part])) for part in ("history", "queries")
        )
        z = (past.value - scaling.center[past.variable]) / scaling.spread[past.variable]
        histories = [
            ((past.time[past.variable == n] - window["origin"]) / 25, z[past.variable == n])
            for n in range(VARIABLES)
        ]
        states = (paper.store[i].hidden - tokens.mean) / tokens.scale
        expected = reference.compute_forecast(
            paper.w,
            histories,
            states,
            future.variable,
            (future.time - window["origin"]) / 25,
            HEADS,
        )
        assert_close(
            forecasts.point[forecasts.queries.sample == i],
            expected * scaling.spread[future.variable] + scaling.center[future.variable],
        )


@pytest.mark.parametrize("size", [1, 64])
def test_forecasts_are_invariant_to_batching(default, size):
    expected = default.network.compute_forecasts(default.weights, default.samples, default.store)
    backwards = default.build_network(size).compute_forecasts(
        default.weights, default.samples[::-1], default.store
    )
    order = np.argsort(-backwards.queries.sample, kind="stable")
    assert_close(backwards.point[order], expected.point)
    assert_close(backwards.knots[order], expected.knots)


def test_forward_pass_traces_once_for_any_sample_count(paper, monkeypatch, tmp_path):
    monkeypatch.setenv("MMISTS_CACHE", str(tmp_path))  # a cached executable needs no trace
    traced_batches = []
    call_model = MMISTS.__call__

    def record_trace(model, batch):
        traced_batches.append(batch)
        return call_model(model, batch)

    monkeypatch.setattr(MMISTS, "__call__", record_trace)
    network = paper.build_network(5)  # no other test compiles this batch size
    samples = paper.samples[network.batcher.layout.can_hold(paper.samples, paper.config.model)]
    for count in (1, 7, 100):
        forecasts = network.compute_forecasts(paper.weights, samples[:count], None)
        assert len(forecasts.point) == samples[:count].count_rows("queries").sum()
    assert len(traced_batches) == 1


def test_sequential_mapping_preserves_gradients(default, monkeypatch):
    monkeypatch.setattr("mmists_jax.models.mmists.mmists.MAX_BATCHED_VARIABLE_COUNT", 1)
    is_sequential = dataclasses.replace(default)
    vars(is_sequential).update(vars(default), network=default.build_network(8))
    vars(is_sequential).pop("_gradient", None)
    assert is_sequential.network.build_model(default.weights[0]).is_sequential
    jax.tree.map(
        assert_close,
        *(setup.compute_gradient(default.samples[2:6]) for setup in (is_sequential, default)),
    )


def test_batch_ignores_future_values(model_setup):
    batcher = model_setup.network.batcher
    samples = model_setup.samples[5:6]
    rows = samples.table.observations
    changed = dataclasses.replace(
        rows, value=rows.value + (np.arange(len(rows)) >= samples.windows["queries"][0, 0])
    )
    other = dataclasses.replace(
        samples, table=dataclasses.replace(samples.table, observations=changed), target_rows=changed
    )
    if model_setup.prior_width:
        samples, other = (
            model_setup.prior.attach_forecasts(part, model_setup.task) for part in (samples, other)
        )
    (before, old), (after, new) = (
        batcher.build_batch(s, batcher.layout, model_setup.store) for s in (samples, other)
    )
    jax.tree.map(np.testing.assert_array_equal, before, after)
    assert (old.value != new.value).any()


def test_model_is_finite_on_empty_history(model_setup):
    empty = model_setup.samples[model_setup.samples.count_rows("history") == 0][:4]
    assert len(empty) == 4
    forecasts = model_setup.network.compute_forecasts(model_setup.weights, empty, model_setup.store)
    assert np.isfinite(forecasts.point).all() and np.isfinite(forecasts.knots).all()
    assert all(np.isfinite(part).all() for part in model_setup.compute_gradient(empty).values())


def test_gradient_reaches_all_parameters(model_setup):
    gradient = model_setup.compute_gradient(model_setup.samples[2:6])
    assert [name for name, part in gradient.items() if not abs(part).max() > 1e-9] == []


def test_model_uses_series_branch_without_tokens(default):
    samples = default.samples[np.arange(8)]
    samples.windows["index"] = NO_TOKENS
    masked, absent = (
        default.network.compute_forecasts(default.weights, samples, store)
        for store in (default.store, None)
    )
    assert_close(masked.point, absent.point)
    plain = Network(dataclasses.replace(default.network.batcher, token_scaling=None), 0)
    assert {name.split(".")[0] for name in default.w.keys() - plain.shapes.keys()} == {
        "qbe",
        "alignment",
        "gate",
    }


def test_epoch_batches_share_one_shape(default):
    train = dataclasses.replace(default.config.train, mirror=(("0", "1"),))
    batcher = default.network.batcher
    shapes = set()
    unaltered = {}
    for i in range(len(default.samples)):
        batch, _ = batcher.build_batch(default.samples[i : i + 1], batcher.layout, default.store)
        unaltered[batch.tokens.states[0].tobytes()] = batch.summary[0]
    shifts = OriginShifts(default.samples, default.task, train, default.prior)
    for epoch in range(3):
        with_tokens = 0
        for batch, _ in list_step_inputs(shifts, batcher, default.store, train, epoch):
            shapes.add(tuple(np.shape(leaf) for leaf in jax.tree.leaves(batch)))
            for states, mask, summary in zip(*batch.tokens[:2], batch.summary, strict=False):
                if mask.any():
                    with_tokens += 1
                    assert_close(summary, unaltered[states.tobytes()])
        assert with_tokens == np.ceil(len(default.samples) * train.token_share)
    assert len(shapes) == 1


def test_remove_seasons_extrapolates_cycles_only(default):
    task = default.task.model_copy(
        update={"periods": (4.0,), "variables": ("cycle", "noise", "none")}
    )
    random = np.random.default_rng(0)
    time = np.sort(random.uniform(-20, 0, 200))
    values = [3 + np.sin(time * np.pi / 2 + 1), random.normal(size=200)]
    history = Histories(
        np.array([[200, 200, 0]]),
        np.repeat([0, 1], 200),
        np.tile(time / 20, 2),
        np.concatenate(values),
    )
    lead = np.linspace(0, 5, 9)
    queries = Queries(np.zeros(27, int), np.repeat([0, 1, 2], 9), np.tile(lead, 3), np.zeros(27))
    rest, season = remove_seasons(history, queries, task)
    np.testing.assert_allclose(
        rest.value[:200].mean() + season[:9], 3 + np.sin(lead * np.pi / 2 + 1), atol=0.15
    )
    assert rest.value[:200].std() < 0.1
    assert not season[9:].any()


def test_layout_isolates_oversized_sample(default):
    random = np.random.default_rng(0)
    ids = np.concatenate([np.arange(200).repeat(30), np.full(30_000, 200)])
    table = pd.DataFrame({"id": ids, "time": random.uniform(0, 10, len(ids)), "x": 1.0})
    samples = load_dataset(default.config.data, table).samples
    layout = Layout.fit(samples, default.config.model, 32, 0)
    slots = layout.count_required_slots(samples, default.config.model)
    plan = list(
        layout.plan_batches(samples, default.config.model, np.zeros(len(samples), int), slots)
    )
    assert sorted(np.concatenate([members for _, members in plan])) == list(range(len(samples)))
    assert sum(shape.queries for shape, _ in plan) < 4 * samples.count_rows("queries").sum()


def test_ensemble_averages_members(default):
    config = dataclasses.replace(default.config.model, members=2)
    pair = Network(dataclasses.replace(default.network.batcher, config=config), 0)
    samples = default.samples[:8]
    members = [
        default.network.compute_forecasts(w[None], samples, None).point for w in pair.initial
    ]
    assert_close(
        pair.compute_forecasts(pair.initial, samples, None).point, np.mean(members, axis=0)
    )
    assert abs(members[0] - members[1]).max() > 1e-3


def test_model_without_qbe_uses_last_token(tmp_path):
    setup = Setup(["no-qbe"], {"model.qbe_layers": 0}).build(tmp_path)
    assert load_config(["no-qbe"]).model.qbe_layers == 0
    qbe = setup.network.build_model(jnp.asarray(setup.weights[0])).qbe
    tokens = draw_normal(6, MLLM_WIDTH)
    mask = np.arange(6) < 4
    last = reference.normalise_rms(reference.apply_linear(setup.w, "qbe.projection", tokens[3]))
    assert_close(
        call_jitted(qbe, tokens, np.zeros((6, WIDTH)), mask), np.tile(last, (VARIABLES, 1))
    )


def test_model_without_alignment_adds_branches(tmp_path):
    setup = Setup(["no-alignment"]).build(tmp_path)
    assert not [name for name in setup.w if name.startswith(("alignment", "gate"))]
    batcher = setup.network.batcher
    batch, _ = batcher.build_batch(setup.samples[:4], batcher.layout, setup.store)

    @nnx.jit
    def compute_branches(model, batch):
        h = (model.encode_series(batch) + model.encode_tokens(batch.tokens)).reshape(-1, WIDTH)
        phi = model.time_embedding(batch.queries.time)
        anchors = batch.anchors.reshape(len(h), -1)
        return model(batch).point, model.predictor(h, phi, anchors, batch.queries)[0]

    assert_close(*compute_branches(setup.network.build_model(jnp.asarray(setup.weights[0])), batch))


def test_draw_targets_keeps_loss_unbiased(default):
    batcher = default.network.batcher
    random = np.random.default_rng(0)
    samples = default.samples[np.argsort(-default.samples.count_rows("queries"))[:3]]
    batch, targets = batcher.build_batch(
        samples, batcher.layout.model_copy(update={"queries": 99}), None
    )
    sampling_weight = np.array([1, 2, 100, 100, 100.0])
    size = np.count_nonzero(targets.weight) // 2
    phases = random.random((400, 1))
    draws = [draw_targets(batch, targets, sampling_weight, size, x.squeeze()) for x in phases]
    for kept, drawn in draws:
        assert len(kept.queries.cell) == size
        assert (kept.queries.cell % VARIABLES == drawn.variable).all()
        assert (drawn.variable > 1).sum() == (targets.variable > 1).sum() > 0
    totals = [drawn.weight @ drawn.value**2 for _, drawn in draws]
    assert np.mean(totals) == pytest.approx(targets.weight @ targets.value**2, rel=0.05)
