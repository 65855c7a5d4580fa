import numpy as np
import pandas as pd
import pytest

from mmists_jax.evaluation.bootstrap import estimate_paired_difference


def test_bootstrap_matches_rescored_draws():
    random = np.random.default_rng(1)
    targets = pd.DataFrame({"record": random.integers(8, size=200), "variable": [0, 0, 0, 1] * 50})
    targets.loc[:1, "variable"] = 2  # so rare that some resamples lack it
    targets[["first", "second"]] = random.exponential(1 + targets[["variable"] * 2])
    cells = targets.groupby(["record", "variable"])
    first, second, counts = (
        # The last record has no target, and must not be drawn.
        np.pad(sums.unstack(fill_value=0).to_numpy(), [(0, 1), (0, 0)])
        for sums in (cells["first"].sum(), cells["second"].sum(), cells.size())
    )

    def rescore_draw(records):
        rows = targets.set_index("record").loc[records]
        score = rows.groupby("variable").mean().mean()
        return score["first"] - score["second"]

    random = np.random.default_rng(5)
    draws = [rescore_draw(random.integers(8, size=8)) for _ in range(100)]
    expected = rescore_draw(range(8)), *np.percentile(draws, [2.5, 97.5]), 8
    assert estimate_paired_difference(first, second, counts, 100, seed=5) == pytest.approx(expected)


def test_bootstrap_covers_true_difference():
    random = np.random.default_rng(0)
    covered = []
    for _ in range(200):
        shared = random.exponential(100, (50, 2))
        first = shared + 1 + random.normal(size=(50, 2))
        second = shared
        found = estimate_paired_difference(first, second, np.ones((50, 2), int), resamples=200)
        covered.append(found.low < 1 < found.high)
        assert found.high - found.low < 0.7
    assert 0.88 < np.mean(covered) < 0.99


def test_bootstrap_gives_no_interval_for_one_record():
    sums = np.array([[6.0], [0.0]])
    assert estimate_paired_difference(sums, 0 * sums, np.array([[2], [0]])) == (3, None, None, 1)
