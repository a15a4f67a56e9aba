"""Small inputs that trip leave-one-out tools, each with JAX's x64 off and on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import TOY_X, TOY_Y, Smoother, names, regression, standardized
from sklearn import datasets, metrics

import jaxstab as js

pytestmark = pytest.mark.usefixtures("either_x64")
SQUARED, ZERO_ONE = js.losses.Squared(), js.losses.ZeroOne()
TOY_HELD_OUT = np.array([9 / 4, 77 / 39, 13 / 4, 125 / 39, 121 / 24])


def toy(X=TOY_X, y=TOY_Y, alpha=1.0, dtype=None):
    return js.stability(js.Ridge(alpha), X, y, loss=SQUARED, dtype=dtype)


def test_fast_path_gives_the_exact_fractions():
    table = js.leave_two_out(js.Ridge(1.0), TOY_X, TOY_Y)
    np.testing.assert_allclose(table.diagonal(), TOY_HELD_OUT, rtol=1e-13)
    np.testing.assert_allclose([table[1, 0], table[0, 1]], [5 / 3, 7 / 3], rtol=1e-13)


def test_large_offsets(either_x64):
    expected = (TOY_HELD_OUT - TOY_Y) ** 2
    np.testing.assert_allclose(toy(TOY_X + 1e8, TOY_Y + 1e6).losses, expected, rtol=1e-8)
    traced = jax.jit(toy)
    for X, y in ((TOY_X + 1e8, TOY_Y), (TOY_X, TOY_Y + 1e6)):
        if either_x64:
            np.testing.assert_allclose(traced(X, y).losses, expected, rtol=1e-8)
        else:
            assert "precision" in names(traced(X, y), fails=True)


def test_leverage_one():
    s = toy(np.c_[TOY_X, [0, 0, 0, 0, 1]], alpha=0.0)
    assert not s.ok and s.findings[0].rows == (4,) and np.isnan(s.losses[4])


def test_more_columns_than_rows():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 50)), rng.normal(size=20)
    wide = toy(X, y, 1e-12)
    narrow = js.stability(js.Ridge(1e-5, intercept=False), X, y, loss=SQUARED, dtype=np.float32)
    assert wide.ok and narrow.ok
    np.testing.assert_allclose([wide.estimate, narrow.estimate], [0.685493, 0.655828], rtol=1e-5)


def test_ill_conditioning():
    x = np.linspace(50, 230, 40)
    y = np.sin(x / 40) + 0.1 * np.random.default_rng(0).normal(size=40)
    powers = x[:, None] ** np.arange(1, 6)
    expected = toy(np.polynomial.legendre.legvander((x - 140) / 90, 5)[:, 1:], y, 0.0).losses
    np.testing.assert_allclose(toy(powers, y, 0.0).losses, expected, rtol=1e-6)
    narrow = toy(powers.astype(np.float32), y.astype(np.float32), 0.0, np.float32)
    # Row 0 extrapolates, and its loss is near 0, so only its prediction can be held to float32's limit.
    assert "precision" in names(narrow, fails=True) or (
        np.allclose(narrow.losses[1:], expected[1:], rtol=1e-2, atol=1e-5)
        and np.allclose(np.sqrt(narrow.losses), np.sqrt(expected), rtol=0, atol=2e-3 * y.std())
    )


def test_ties_among_neighbours_go_to_the_earlier_row():
    X, y = np.array([0.0, 1, 2]), np.array([0, 0, 1])
    assert js.leave_one_out(js.KNNClassifier(1), X, y, loss=ZERO_ONE).tolist() == [0, 0, 1]
    assert js.leave_one_out(js.KNNClassifier(1), X[::-1], y[::-1], loss=ZERO_ONE).tolist() == [1, 1, 0]


def test_a_row_is_left_out_by_index():
    assert js.leave_one_out(js.KNNRegressor(1), [0, 0, 0, 0, 5], [1, 2, 3, 4, 5]).tolist() == [2, 1, 1, 1, 1]


@pytest.mark.parametrize("y", [[0, 0, 0, 1, 1, 1, 2], [0, 0, 0, 0, 1]])
def test_a_class_vanishes(y):
    s = js.stability(js.RidgeClassifier(), np.arange(len(y)), y, loss=ZERO_ONE)
    assert s.ok and s.losses[-1] == 1
    assert [(f.name, f.rows) for f in s.findings] == [("class-vanishes", (len(y) - 1,))]


def test_separable_classes():
    s = js.stability(js.Logistic(0.0), [-2, -1, 1, 2], [0, 0, 1, 1], loss=js.losses.Log())
    assert "not-converged" in names(s, fails=True)


def test_weak_regularisation():
    X, y = datasets.load_breast_cancer(return_X_y=True)
    losses = js.leave_one_out(js.Logistic(0.01), standardized(X), y, loss=js.losses.Log())
    assert losses.mean() == pytest.approx(0.2123, abs=1e-4)


def test_duplicate_rows():
    rng = np.random.default_rng(0)
    X, y, groups = (
        np.repeat(a, 2, axis=0) for a in (rng.normal(size=(50, 2)), rng.integers(2, size=50), range(50))
    )
    alone = js.assess(js.KNNClassifier(1), X, y, loss=ZERO_ONE)
    assert alone.ok and alone.estimate == 0 and "duplicates" in names(alone)
    grouped = js.assess(js.KNNClassifier(1), X, y, loss=ZERO_ONE, groups=groups)
    assert abs(grouped.estimate - 0.5) < 0.15 and "duplicates" not in names(grouped)
    assert "risk is per group" in grouped._sample_line()


class Majority(js.Learner):
    def fit(self, X, y):
        return jnp.mean(y) > 0.5

    def predict(self, model, x):
        return model


def test_majority_vote():
    result = js.assess(Majority(), np.arange(20), [0, 1] * 10, loss=ZERO_ONE)
    assert result.ok and result.estimate == 1 and "unstable" in names(result)


class Rule(js.Learner):
    """Ignores its data, except that it gives NaN without the row whose first column is `needs`."""

    direction: jax.Array
    needs: float = 0.0

    output = "margin"

    def fit(self, X, y):
        return jnp.where((self.needs == 0) | jnp.any(X[:, 0] == self.needs), 1, jnp.nan)

    def predict(self, model, x):
        return model * x @ self.direction


def test_no_errors_seen():
    X = regression(100, 2)[0]
    result = js.assess(Rule(np.array([1.0, 0])), X, X[:, 0] > 0, loss=ZERO_ONE)
    assert result.ok and result.estimate == result.lower == 0 and 0.03 < result.upper < 0.04
    assert result.intervals["second_moment"].upper == pytest.approx(1 - 0.025**0.01)


def test_one_refit_gives_nan():
    X = regression(100, 2)[0]
    result = js.assess(Rule(np.array([1.0, 0]), needs=X[3, 0]), X, X[:, 0] > 0, loss=ZERO_ONE)
    assert not result.ok and [f.rows for f in result.findings] == [(3,)]


def test_a_learner_against_itself():
    def compare(alpha):
        result = js.compare(js.Ridge(alpha), js.Ridge(alpha), TOY_X, TOY_Y, loss=SQUARED)
        return result.upper, result

    slope, result = jax.jit(jax.grad(compare, has_aux=True))(1.0)
    assert result.ok and result.estimate == result.lower == result.upper == 0 and result.p_value == 0.5
    assert abs(slope) < 4 * np.finfo(slope.dtype).eps  # two gradients cancel, to rounding


def test_best_of_many():
    rng = np.random.default_rng(0)
    rules = [Rule(direction) for direction in np.eye(50)]
    results = [
        js.select(rules, rng.normal(size=(100, 50)), rng.integers(2, size=100), loss=ZERO_ONE, pairs=100)
        for _ in range(10)
    ]
    assert np.mean([result.estimate for result in results]) < 0.41
    assert sum(result.lower <= 0.5 <= result.upper for result in results) >= 9


def test_repeated_eigenvalues():
    def estimate(s):
        X = s * jnp.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
        return js.stability(js.Ridge(1.0, intercept=False), X, [1, 2, 3, 4], loss=SQUARED).estimate

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(estimate))(1.0), (16.375, 10.75), rtol=1e-5)


def test_zero_distances():
    def estimate(lengthscale):
        learner = js.KernelRidge(1.0, js.kernels.Matern(lengthscale, nu=0.5))
        return js.stability(learner, [0, 0, 1, 1, 3], TOY_Y, loss=SQUARED).estimate

    slope = jax.jit(jax.grad(estimate))(1.0)
    assert np.isfinite(slope) and slope != 0


def test_cholesky_fails():
    x = np.linspace(0, 1, 100, dtype=np.float32)
    s = js.stability(js.KernelRidge(1e-7, js.kernels.RBF(1.0)), x, np.sin(x), loss=SQUARED, dtype=x.dtype)
    with pytest.raises(js.ResultError, match="float64"):
        s.check()


@pytest.mark.parametrize("learner", [js.Ridge(), Smoother()])
def test_tile_size_changes_nothing(learner):
    X, y = regression(20, 3)
    first, *others = (js.stability(learner, X, y, loss=SQUARED, tile=tile) for tile in (1, 7, 20))
    for s in others:
        np.testing.assert_allclose(
            [*s.betas, s.cross, *s.influence], [*first.betas, first.cross, *first.influence], rtol=1e-9
        )


@pytest.mark.parametrize("metric", [metrics.r2_score, metrics.roc_auc_score, "r2"])
def test_a_metric_that_is_no_mean_is_refused(metric):
    with pytest.raises(ValueError, match="mean of losses"):
        js.assess(js.Ridge(), TOY_X, TOY_Y, loss=metric)
