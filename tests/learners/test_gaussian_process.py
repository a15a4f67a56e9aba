"""The Gaussian process and its loss, against scikit-learn's refits and SciPy's density."""

import functools
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_moments_match, fold_table, refit_table, regression
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import jaxstab as js
from jaxstab._contracts.learner import refits_of
from jaxstab.extend import RowSets

NLL, SQUARED = js.losses.GaussianNLL(), js.losses.Squared()
X, Y = regression(20, 3)
NEW = X[:4] + 0.5
GP = js.GaussianProcess(js.kernels.RBF(1.5), noise=0.3, signal=2.0)
slow = pytest.mark.slow


def peer(X, y, at, weights=1.0):
    """Columns of the mean and the variance."""
    kernel = kernels.ConstantKernel(GP.signal) * kernels.RBF(GP.kernel.lengthscale)
    model = GaussianProcessRegressor(kernel, alpha=GP.noise / weights, optimizer=None).fit(X, y)
    mean, deviation = model.predict(at, return_std=True)
    return np.c_[mean, deviation**2 + GP.noise]


def nll(table, y):
    return -stats.norm.logpdf(y, table[..., 0], np.sqrt(table[..., 1]))


@functools.cache
def table():
    return refit_table(peer, X, Y)


def test_fits_and_pairs_equal_scikit_learns():
    fitted = pickle.loads(pickle.dumps(js.fit(GP, X, Y)))
    np.testing.assert_allclose(np.stack(fitted.predict(NEW), -1), peer(X, Y, NEW))
    found = js.leave_two_out(GP, X, Y)
    np.testing.assert_allclose(np.stack([found.mean, found.variance], -1), table())
    assert_moments_match(js.stability(GP, X, Y, loss=NLL), nll(table(), Y))


def test_a_loss_on_values_reads_the_mean_and_a_function_gets_both():
    np.testing.assert_allclose(js.leave_one_out(GP, X, Y, loss=SQUARED), (np.diag(table()[..., 0]) - Y) ** 2)
    s = js.stability(GP, X, Y, loss=lambda prediction, y: (prediction.mean - y) ** 2 / prediction.variance)
    assert_moments_match(s, (table()[..., 0] - Y) ** 2 / table()[..., 1])


def test_weighted_sets_and_new_points_equal_scikit_learns(x64):
    weights = np.random.default_rng(0).uniform(0.2, 4, len(X)) * (np.arange(len(X)) != 7)
    sets = np.array([[7, 20, 20], [0, 7, 20], [20, 3, 20], [1, 5, 9]], np.int32)

    @jax.jit
    def probe(weights):
        refits = refits_of(GP, X, Y, {"weights": weights})
        points = refits.read_points(NEW, (1, 2, 3))
        found = refits.without(RowSets(sets, len(X), (1, 2, 3)), points)
        return found.held_out, found.at(points), found.status, refits.fitted()

    def without(rows, at):
        kept = np.setdiff1d(np.flatnonzero(weights), rows)
        return peer(X[kept], Y[kept], at, weights[kept])

    held_out, at_points, status, fitted = probe(weights)
    assert not status.any()
    np.testing.assert_allclose(fitted, without([], X))
    for k, rows in enumerate(sets):
        np.testing.assert_allclose(held_out[k][rows < 20], without(rows, X[rows[rows < 20]]))
        np.testing.assert_allclose(at_points[k], without(rows, NEW))


def test_groups_and_folds_equal_scikit_learns():
    labels = np.arange(len(X)) % 10
    losses = nll(fold_table(peer, X, Y, labels), Y)
    by_group = losses @ (labels[:, None] == np.arange(10)) / 2
    np.testing.assert_allclose(js.leave_two_out(GP, X, Y, loss=NLL, groups=labels), by_group)
    result = js.assess(GP, X, Y, loss=NLL, folds=labels)
    np.testing.assert_allclose(result.estimate, np.diag(by_group).mean())
    assert js.from_dict(json.loads(json.dumps(result.to_dict()))) == result


def test_metrics_read_the_mean_beside_the_density():
    report = js.evaluate(GP, X, Y, metrics=["r2", "rmse", NLL])
    held_out = np.diagonal(table()).T
    error = np.mean((held_out[:, 0] - Y) ** 2)
    expected = {"r2": 1 - error / Y.var(ddof=1), "rmse": error**0.5, "gaussian_nll": nll(held_out, Y).mean()}
    assert {name: report[name].estimate for name in expected} == pytest.approx(expected)


@slow
def test_tuning_finds_the_kernel_that_drew_the_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(-10, 10, (150, 1))
    y = rng.multivariate_normal(np.zeros(150), np.exp(-((x - x.T) ** 2) / 2) + 0.04 * np.eye(150))
    # The objective starts above 0 and ends below it.
    result = js.tune(js.GaussianProcess(js.kernels.RBF(3.0), noise=1.0), x, y, loss=NLL)
    assert result.converged and result.values[0] > 0 > result.values[-1]
    assert 0.7 < result.learner.kernel.lengthscale < 1.4 and 0.03 < result.learner.noise < 0.055


@slow
def test_tuned_scores_the_variance_by_default():
    model = js.fit(js.Tuned(GP, grid={"noise": [GP.noise, 9.0]}, folds=None), X, Y).model
    np.testing.assert_allclose(model.estimates[0], np.diag(nll(table(), Y)).mean())


@slow
def test_the_gradient_of_a_limit_equals_differences(x64):
    upper = jax.jit(jax.value_and_grad(lambda learner: js.assess(learner, X, Y, loss=NLL).upper))
    for name, slope in zip(
        ("kernel.lengthscale", "noise", "signal"), jax.tree.leaves(upper(GP)[1]), strict=True
    ):
        value = functools.reduce(getattr, name.split("."), GP)
        low, high = (upper(GP.at_grid_point({name: value + step}))[0] for step in (-1e-5, 1e-5))
        np.testing.assert_allclose(slope, (high - low) / 2e-5, rtol=1e-6)


@slow
def test_float32_keeps_the_digits_of_small_changes():
    X, y = regression(600, 3)
    low, high = (js.stability(GP, X, y, loss=NLL, pairs="all", dtype=each) for each in ("float32", "float64"))
    assert low.losses.dtype == np.float32
    np.testing.assert_allclose(low.betas, high.betas, rtol=1e-3)


@slow
def test_columns_of_y_share_one_variance():
    targets = np.c_[Y, 1 - Y]
    expected = sum(js.leave_two_out(GP, X, column, loss=NLL) for column in targets.T)
    assert_moments_match(js.stability(GP, X, targets, loss=NLL), expected)


def test_the_loss_takes_a_pair_or_names():
    for prediction in [(1.0, 4.0), {"variance": 4.0, "mean": 1.0}]:
        np.testing.assert_allclose(NLL(prediction, 2.5), -stats.norm.logpdf(2.5, 1, 2), rtol=1e-6)
    for prediction in [jnp.array([1.0, 4.0]), {"mean": 1.0, "scale": 2.0}]:
        with pytest.raises(TypeError, match=r"\(mean, variance\)"):
            NLL(prediction, 2.5)
    with pytest.raises(ValueError, match="one variance"):
        NLL((jnp.zeros(2), jnp.eye(2)), jnp.ones(2))


def test_refusals():
    with pytest.raises(ValueError, match="noise must be finite and positive"):
        js.GaussianProcess(noise=0)
    with pytest.raises(ValueError, match="predicts only a mean"):
        js.evaluate(GP, X, Y, metrics=[js.metrics.Skill(NLL)])
