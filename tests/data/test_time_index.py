"""Rows with a time index get advice if their held-out residuals follow each other."""

import numpy as np
import pandas as pd
import pytest
from reference import names
from scipy.signal import lfilter
from sklearn.linear_model import Ridge

import jaxstab as js

N, SQUARED = 240, js.losses.Squared()
HOURS = pd.date_range("2024-01-01", periods=N, freq="h")
RNG = np.random.default_rng(0)
X, NOISE = pd.DataFrame(RNG.normal(size=(N, 2)), HOURS), RNG.normal(size=N)


def target(correlation):
    return X[0] + lfilter([1], [1, -correlation], NOISE)


def is_advised(result):
    assert result.ok
    return "dependent-rows" in names(result)


def assess(X, y, **options):
    return js.assess(js.Ridge(), X, y, loss=SQUARED, **options)


def test_the_advice_follows_the_residuals_correlation():
    found = []
    for correlation in np.linspace(-0.3, 0.8, 23):
        y = target(correlation)
        residuals = y.to_numpy() - js.leave_one_out(js.Ridge(), X, y)
        residuals -= residuals.mean()
        found.append(is_advised(assess(X, y)))
        assert found[-1] == (residuals[1:] @ residuals[:-1] / (residuals @ residuals) > 0.25)
    assert not found[0] and found[-1]


def test_time_decides_and_not_the_order_of_the_rows():
    rows = np.random.default_rng(1).permutation(N)
    assert is_advised(assess(X.iloc[rows], target(0.8).iloc[rows]))
    assert is_advised(assess(X.to_period(), target(0.8).to_period()))
    # Sorted by its noise, a table's neighbouring residuals are nearly equal.
    rows = np.argsort(NOISE)
    sorted_X, sorted_y = X.iloc[rows], target(0).iloc[rows]
    assert not is_advised(assess(sorted_X, sorted_y))
    assert not is_advised(assess(sorted_X.reset_index(drop=True), sorted_y.to_numpy()))
    assert not is_advised(assess(sorted_X.set_axis(HOURS[[0] * N]), sorted_y.to_numpy()))


def test_blocks_as_groups_are_the_remedy():
    assert "groups=X.index.to_period(" in str(assess(X, target(0.8)))
    result = assess(X, target(0.8), groups=X.index.to_period("D"))
    assert result.stability.n == 10 and not is_advised(result)


@pytest.mark.parametrize(
    "call",
    [
        lambda y: js.evaluate(js.Ridge(), X, y, metrics=["rmse"]),
        lambda y: js.compare(js.Ridge(), js.Ridge(9), X, y, loss=SQUARED),
        lambda y: js.select(js.Ridge(), X, y, loss=SQUARED, grid={"alpha": [1, 9]}),
        lambda y: js.assess(js.RidgeClassifier(), X, y > 0, loss=js.losses.ZeroOne()),
        pytest.param(
            lambda y: js.assess(js.from_sklearn(Ridge()), X.to_numpy(), y, loss=SQUARED, pairs=N),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["evaluate", "compare", "select", "classifier", "host"],
)
def test_other_workflows_and_learners_advise_too(call):
    assert is_advised(call(target(0.9))) and not is_advised(call(target(0)))
