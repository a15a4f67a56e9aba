"""MEstimator's warm refits against SciPy's and statsmodels' cold ones, and the fits that it must refuse."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import estimate_by_folds, fold_table, names, refit_table, regression

import jaxstab as js
from jaxstab._learners.removal import Removal

N = 24
X, Y = regression(N, 3)
ROWS = np.arange(N)
WEIGHTS = np.where(ROWS == 9, 0, np.random.default_rng(1).exponential(size=N))


class Linear(js.MEstimator):
    """Each loss is mixed in by a float, so that all of them share their programs."""

    alpha: float = 0.0
    robust: float = 0.0
    logistic: float = 0.0
    huber: float = 0.0
    cauchy: float = 0.0

    def init(self, X, y):
        return {"coef": jnp.zeros(X.shape[1]), "level": jnp.mean(y)}

    def predict(self, params, x):
        return x @ params["coef"] + params["level"]

    def row_loss(self, params, x, y):
        score = self.predict(params, x)
        error = jnp.abs(score - y)
        return (
            self.robust * jnp.sqrt(1 + (score - y) ** 2)
            + self.logistic * (jax.nn.softplus(score) - y * score)
            + self.huber * jnp.where(error < 1, (score - y) ** 2 / 2, error - 0.5)
            + self.cauchy * jnp.log1p((score - y) ** 2)
        )

    def penalty(self, params):
        return self.alpha / 2 * params["coef"] @ params["coef"]


ROBUST = Linear(0.5, robust=1.0)


def robust_predictor(alpha):
    """By reweighted least squares."""

    def predict(X, y, at):
        design, weights = np.c_[X, np.ones(len(X))], np.ones(len(X))
        penalty = np.diag(np.r_[np.full(X.shape[1], alpha), 0])
        for _ in range(150):
            coef = np.linalg.solve(design.T * weights @ design + penalty, design.T * weights @ y)
            weights = 1 / np.hypot(1, design @ coef - y)
        return at @ coef[:-1] + coef[-1]

    return predict


@jax.jit
def _cold_fit(learner, X, y):
    return jax.vmap(learner.predict, (None, 0))(learner.fit(X[2:], y[2:]), X[:2])


def cold_pairs(learner, X, y):
    """`leave_two_out` off its diagonal, by a fit from `init` for each entry."""
    table = np.full((N, N), np.nan)
    with jax.enable_x64(True):
        for i, j in zip(*np.triu_indices(N, 1), strict=True):
            order = np.r_[j, i, np.delete(ROWS, [i, j])]
            table[i, j], table[j, i] = np.asarray(_cold_fit(learner, X[order], y[order]))
    return table


def assert_pairs_are_cold(learner, X, y):
    table = js.leave_two_out(learner, X, y)
    off = ~np.eye(N, dtype=bool)
    np.testing.assert_allclose(table[off], cold_pairs(learner, X, y)[off], rtol=1e-7, atol=1e-7)
    return table


def failed(learner, X, y):
    """The rows, and the pairs of other rows, without which the fit is flagged."""
    with pytest.warns(RuntimeWarning, match="isolated minimum"):
        is_nan = np.isnan(js.leave_two_out(learner, X, y))
    rows = np.diag(is_nan)
    return np.flatnonzero(rows).tolist(), np.argwhere(np.triu(is_nan & ~rows & ~rows[:, None])).tolist()


def test_rows_and_pairs_match_reweighted_least_squares():
    expected = refit_table(robust_predictor(0.5), X, Y)
    np.testing.assert_allclose(js.leave_two_out(ROBUST, X, Y), expected, atol=1e-8)


def test_columns_and_targets_need_no_scaling():
    assert_pairs_are_cold(Linear(robust=1.0), X * [1e4, 1, 1e-4] + [1e5, 0, 0], 300 * Y + 4000)


def test_a_loss_whose_curvature_jumps():
    assert np.isfinite(assert_pairs_are_cold(Linear(0.1, huber=1.0), X, Y)).all()


def test_rows_that_alone_determine_a_parameter_are_flagged():
    """Its gradient is then 0, so a warm start would keep what the full fit learnt from them."""
    assert failed(Linear(robust=1.0), np.c_[X[:, :2], ROWS == 4], Y) == ([4], [])
    assert failed(Linear(robust=1.0), np.c_[X[:, :2], ROWS < 2], Y) == ([], [[0, 1]])
    # The flat direction is no single parameter.
    assert failed(Linear(robust=1.0), np.c_[X[:, :2], X[:, 0] - X[:, 1] + (ROWS == 4)], Y) == ([4], [])


@pytest.mark.parametrize("alpha", [1e-3, 1e-9])
def test_a_weak_penalty_undoes_what_the_removed_row_taught(alpha):
    assert np.isfinite(assert_pairs_are_cold(Linear(alpha, robust=1.0), np.c_[X[:, :2], ROWS == 4], Y)).all()


def test_a_minimum_at_infinity_is_flagged():
    learner, labels = Linear(logistic=1.0), 1.0 * (ROWS % 2)
    assert failed(learner, X, 1.0 * (X[:, 0] > 0))[0] == ROWS.tolist()
    # Row 1 alone, and then rows 1 and 3 together, keep the last column from marking only class 0.
    assert failed(learner, np.c_[X[:, :2], np.isin(ROWS, [0, 1, 2, 4])], labels) == ([1], [])
    assert failed(learner, np.c_[X[:, :2], np.isin(ROWS, [0, 1, 2, 3, 4, 6])], labels) == ([], [[1, 3]])


def test_the_edge_of_a_flat_stretch_is_flagged():
    """The last column's three rows make it their median, which any point between two of them is."""
    marked, y = np.c_[X[:, :2], ROWS < 3], np.r_[-9, 0, 9, Y[3:]]
    assert failed(Linear(huber=1.0), marked, y)[0] == [0, 1, 2]
    # Rows 2 and 6 have no curvature to take, but push the few rows that have some to where it ends.
    columns, y = regression(N, 3, seed=2)
    assert [2, 6] in failed(Linear(huber=1.0), 1.0 * (columns > 0.5), np.round(3 * y))[1]


def test_a_full_fit_that_fails_says_why():
    twice = np.c_[X[:, :2], X[:, 0]]
    for learner, columns in ((Linear(robust=1.0), twice), (ROBUST.replace(alpha=-50.0), X)):
        fitted = js.fit(learner, columns, Y)
        assert names(fitted, fails=True) == {"not-converged"}
        with pytest.raises(js.ResultError, match="isolated minimum"):
            fitted.predict(columns)


def test_the_full_fit_does_not_choose_among_several_minima():
    """Half the rows lie at either level, and a warm start would stay where the held-out row had led."""
    y = np.where(ROWS % 2, 6.0, -6.0) + Y / 4
    table = assert_pairs_are_cold(Linear(1e3, cauchy=1.0), X, y)
    assert np.all(np.diag(table) * y < 0)
    # Here no single row decides, but some pairs do.
    columns, y = regression(N, 3, seed=5)
    assert_pairs_are_cold(Linear(cauchy=1.0), columns, 5 * y)


def test_ordinary_refits_need_no_newton_step():
    X, y = regression(200, 3)

    def no_rescue(self, removed, shifts, pending):
        return shifts, pending

    with mock.patch.object(Removal, "rescue", no_rescue):
        held_out = js.leave_two_out(ROBUST, X.astype(np.float32), y.astype(np.float32), tile=128)
    assert held_out.dtype == np.float32
    predict = robust_predictor(0.5)
    for i, j in np.random.default_rng(0).integers(200, size=(10, 2)):
        kept = np.delete(np.arange(200), [i, j])
        assert held_out[i, j] == pytest.approx(predict(X[kept], y[kept], X[j]), abs=2e-5)


def test_folds_of_groups():
    X, y = regression(60, 3)
    groups = np.arange(60) * 23 // 60
    result = js.assess(ROBUST, X, y, loss=js.losses.Squared(), folds=10, groups=groups)
    folds = result.stability.pairs.fold_of[groups]
    expected = estimate_by_folds(
        (fold_table(robust_predictor(0.5), X, y, folds) - y) ** 2, folds, None, groups
    )
    np.testing.assert_allclose((result.estimate, result.standard_error), expected, rtol=1e-7)


class Wide(Linear):
    """A class of its own, so that no program with a Hessian is reused."""


def test_without_a_hessian():
    with mock.patch("jaxstab._learners.smooth_solver._MOST_FOR_HESSIAN", 0):
        scaled = X * [1e3, 1, 1e-3]
        expected = refit_table(robust_predictor(0.0), scaled, Y)
        np.testing.assert_allclose(js.leave_two_out(Wide(robust=1.0), scaled, Y), expected, atol=1e-8)
        assert failed(Wide(robust=1.0), np.c_[X[:, :2], X[:, 0] - X[:, 1] + (ROWS == 4)], Y) == ([4], [])
        marked = np.c_[X[:, :2], np.isin(ROWS, [0, 1, 2, 4])]
        assert failed(Wide(logistic=1.0), marked, 1.0 * (ROWS % 2)) == ([1], [])


def test_many_parameters_hold_no_square_matrix():
    X, y = jax.ShapeDtypeStruct((100, 50_000), np.float32), jax.ShapeDtypeStruct((100,), np.float32)
    assert "50001,50001" not in str(
        jax.make_jaxpr(lambda *data: ROBUST.refits(*data).without_one(jnp.arange(9)))(X, y)
    )


class Pairwise(js.MEstimator):
    """A loss over pairs of rows."""

    alpha: float = 0.5

    def init(self, X, y):
        return jnp.zeros(X.shape[1])

    def objective(self, params, X, y, weights):
        errors = X @ params - y
        losses = jnp.sqrt(1 + (errors[:, None] - errors[None]) ** 2)
        return weights @ losses @ weights / jnp.sum(weights) + self.alpha * params @ params

    def predict(self, params, x):
        return x @ params


@pytest.mark.slow
def test_an_objective_that_is_no_sum_over_rows():
    report = js.check_learner(Pairwise(), X, Y, checks=["fast_path", "grad"])
    assert report.outcomes == ("passed", "passed"), report
    assert report.notes[1] == "in X, learner.alpha, y"


@pytest.mark.slow
def test_the_whole_contract():
    js.check_learner(ROBUST, X, Y).check()
    js.check_learner(ROBUST, X, Y, weights=WEIGHTS).check()


class NegativeBinomial(js.MEstimator):
    fit_metadata = ("weights", "offset")

    def init(self, X, y):
        return {"coef": jnp.zeros(X.shape[1]), "level": jnp.log(jnp.mean(y)), "log_size": 0.0}

    def predict(self, params, x, offset=0.0):
        return jnp.exp(x @ params["coef"] + params["level"] + offset)

    def row_loss(self, params, x, y, offset=0.0):
        size, mean = jnp.exp(params["log_size"]), self.predict(params, x, offset)
        return -jax.scipy.stats.nbinom.logpmf(y, size, size / (size + mean))


class Ordinal(js.MEstimator):
    output = "probabilities"

    def init(self, X, y):
        return jnp.zeros(X.shape[1]), jnp.arange(self.class_count(y) - 1)

    def predict(self, params, x):
        coef, cuts = params
        below = jax.nn.sigmoid(cuts - x @ coef)
        return jnp.append(below, 1) - jnp.append(0, below)

    def row_loss(self, params, x, y):
        return -jnp.log(self.predict(params, x)[y])


def assert_some_entries_match(table, predict):
    for i, j in [(0, 0), (7, 7), (0, 1), (5, 3), (38, 12), (20, 39)]:
        kept = np.delete(np.arange(len(table)), [i, j])
        np.testing.assert_allclose(table[i, j], predict(kept, [j])[0], rtol=1e-6)


@pytest.mark.slow
def test_a_negative_binomial_with_exposures_matches_statsmodels():
    models = pytest.importorskip("statsmodels.discrete.discrete_model")
    rng = np.random.default_rng(0)
    X, offset = rng.normal(size=(60, 2)), rng.normal(size=60) / 2
    y, design = rng.poisson(np.exp(1.5 + X[:, 0] / 2 + offset) * rng.gamma(2, 0.5, 60)), np.c_[X, np.ones(60)]

    def predict(kept, at):
        model = models.NegativeBinomial(y[kept], design[kept], offset=offset[kept])
        fitted = model.fit(model.fit(disp=0, maxiter=200).params, method="newton", disp=0)
        return fitted.predict(design[at], offset=offset[at])

    assert_some_entries_match(js.leave_two_out(NegativeBinomial(), X, y, offset=offset), predict)
    # Counts that vary less than Poisson's have no finite size.
    assert not js.fit(NegativeBinomial(), X, 4 + np.arange(60) % 2, offset=0 * offset).ok


@pytest.mark.slow
def test_an_ordinal_model_matches_statsmodels():
    models = pytest.importorskip("statsmodels.miscmodels.ordinal_model")
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2))
    y = np.digitize(X[:, 0] + rng.logistic(size=60), [-1, 0, 1.5])

    def predict(kept, at):
        return (
            models.OrderedModel(y[kept], X[kept], distr="logit").fit(method="newton", disp=0).predict(X[at])
        )

    assert_some_entries_match(js.leave_two_out(Ordinal(), X, y), predict)


@pytest.mark.slow
def test_tuning_a_field_finds_the_least_held_out_loss():
    X, y = regression(30, 8)

    def estimate(alpha):
        predict = robust_predictor(alpha)
        return np.mean([(predict(np.delete(X, k, 0), np.delete(y, k), X[k]) - y[k]) ** 2 for k in range(30)])

    tuned = js.tune(ROBUST, X, y, loss=js.losses.Squared(), parameters="alpha")
    alpha = float(tuned.learner.alpha)
    assert tuned.converged
    assert estimate(alpha) < min(estimate(1.05 * alpha), estimate(alpha / 1.05))


class Centres(js.MEstimator):
    """k-means, whose loss curves upwards wherever it is smooth."""

    def init(self, X, y):
        return X[:3]

    def predict(self, centres, x):
        return jnp.min(jnp.sum((centres - x[None]) ** 2, axis=1))

    def row_loss(self, centres, x, y):
        return self.predict(centres, x)


@pytest.mark.slow
def test_an_init_that_reads_the_rows_sees_none_that_is_held_out():
    assert_pairs_are_cold(Centres(), X, Y)
