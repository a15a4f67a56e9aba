"""Compilation is nearly all of these tests' time, so most of them share a few shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import choosing_as_on, classification, names, refit_table, standardized
from scipy.special import expit
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from threadpoolctl import threadpool_limits

import jaxstab as js

pytestmark = pytest.mark.filterwarnings("ignore:'C' was deprecated")

N = 18
X, Y = classification(N, 3)
COUNTS = np.random.default_rng(1).poisson(np.exp(1 + X[:, 0] / 2)).astype(float)
SEPARABLE = (X[:, 0] > 0).astype(int)


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    with threadpool_limits(1):
        yield


def sklearn_logistic(alpha, intercept=True):
    def predict(X, y, at):
        model = LogisticRegression(
            C=1 / alpha if alpha else np.inf, fit_intercept=intercept, solver="newton-cholesky", tol=1e-10
        )
        return model.fit(X, y).decision_function(at)

    return predict


def sklearn_poisson(alpha, intercept=True):
    def predict(X, y, at):
        model = PoissonRegressor(
            alpha=alpha / len(X), fit_intercept=intercept, solver="newton-cholesky", tol=1e-10
        )
        return model.fit(X, y).predict(at)

    return predict


@jax.jit
def weighted_fits(learner, X, y, weights):
    def outputs(weights):
        model = learner.fit_weighted(X, y, weights)
        return jnp.where(learner.converged(model), jax.vmap(lambda x: learner.predict(model, x))(X), jnp.nan)

    return jax.vmap(outputs)(weights)


def newton_table(learner, X, y):
    """`leave_two_out` by a fresh Newton fit for each entry."""
    i, j = np.triu_indices(len(X))
    weights = 1.0 - np.maximum(np.eye(len(X))[i], np.eye(len(X))[j])
    with jax.enable_x64(True):
        outputs = np.asarray(weighted_fits(learner, X, y, weights))
    table = np.empty((len(X), len(X)))
    table[i, j], table[j, i] = outputs[np.arange(len(i)), j], outputs[np.arange(len(i)), i]
    return table


def flagged_rows(learner, X, y, match):
    with pytest.warns(RuntimeWarning, match=match):
        return np.flatnonzero(np.isnan(js.leave_one_out(learner, X, y).reshape(len(y), -1)[:, 0])).tolist()


def test_logistic_refits_match_scikit_learn():
    expected = refit_table(sklearn_logistic(0.5), X, Y)
    np.testing.assert_allclose(js.leave_two_out(js.Logistic(0.5), X, Y), expected, atol=1e-7)
    np.testing.assert_allclose(newton_table(js.Logistic(0.5, classes=2), X, Y), expected, atol=1e-7)


def test_poisson_refits_match_scikit_learn():
    expected = refit_table(sklearn_poisson(2.0), X, COUNTS)
    np.testing.assert_allclose(js.leave_two_out(js.Poisson(2.0), X, COUNTS), expected, rtol=1e-7)


def test_scaling_the_counts_and_alpha_scales_the_means():
    table = js.leave_two_out(js.Poisson(2.0), X, COUNTS)
    for scale in (1e-9, 1e9):
        scaled = js.leave_two_out(js.Poisson(2.0 * scale), X, COUNTS * scale)
        np.testing.assert_allclose(scaled, table * scale, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize("alpha", [1e4, 1.0, 1e-3, 1e-9, 0.0])
def test_fast_path_and_newton_agree_on_values_and_on_failures(alpha):
    """Samples this small are often separable, or become so without a row or two."""
    for seed in range(8):
        X, y = classification(N, 3, seed=seed)
        expected = newton_table(js.Logistic(alpha, classes=2), X, y)
        assert alpha == 0 or np.isfinite(expected).all()
        np.testing.assert_allclose(js.leave_two_out(js.Logistic(alpha), X, y), expected, rtol=1e-5, atol=1e-6)


def test_labels_in_every_form():
    expected = js.leave_one_out(js.Logistic(), X, Y)
    for labels in (2 * Y - 1, Y + 1, Y == 1, Y.astype(float), np.where(Y, "yes", "no").tolist(), Y[:, None]):
        np.testing.assert_array_equal(js.leave_one_out(js.Logistic(), X, labels), expected)


def test_large_offsets_change_nothing():
    grid = np.round(X * 64) / 64
    expected = js.leave_two_out(js.Logistic(), grid, Y)
    np.testing.assert_allclose(js.leave_two_out(js.Logistic(), grid + 1e8, Y), expected, atol=1e-8)


def test_ill_conditioned_columns_act_as_an_orthogonal_basis():
    powers = np.linspace(1000, 1100, N)[:, None] ** np.arange(1, 4)
    basis = np.polynomial.legendre.legvander(np.linspace(-1, 1, N), 3)[:, 1:]
    expected = js.leave_two_out(js.Poisson(0.0), basis, COUNTS)
    np.testing.assert_allclose(js.leave_two_out(js.Poisson(0.0), powers, COUNTS), expected, rtol=1e-6)


@pytest.mark.parametrize("third", [X[:, 0] - 2 * X[:, 1], np.full(N, 7.0)], ids=["collinear", "constant"])
def test_a_redundant_column_changes_no_unpenalised_fit(third):
    peer = sklearn_poisson(0.0)
    expected = [peer(np.delete(X[:, :2], k, 0), np.delete(COUNTS, k), X[[k], :2])[0] for k in range(N)]
    held_out = js.leave_one_out(js.Poisson(0.0), np.c_[X[:, :2], third], COUNTS)
    np.testing.assert_allclose(held_out, expected, rtol=1e-7)


def test_rows_that_alone_determine_a_coefficient_are_flagged():
    counts = COUNTS + 1
    assert flagged_rows(js.Poisson(0.0), np.c_[X[:, :2], np.arange(N) == 4], counts, "without row 4 ") == [4]
    with pytest.warns(RuntimeWarning, match="rows 0, 1 "):
        table = js.leave_two_out(js.Poisson(0.0), np.c_[X[:, :2], np.arange(N) < 2], counts)
    assert np.argwhere(np.isnan(table)).tolist() == [[0, 1], [1, 0]]


def test_separable_classes_are_flagged():
    fitted = js.fit(js.Logistic(alpha=0), [-2, -1, 1, 2], [0, 0, 1, 1])
    assert names(fitted, fails=True) == {"not-converged"}
    assert flagged_rows(js.Logistic(0.0), X, SEPARABLE, "did not converge") == list(range(N))


def test_a_removal_that_separates_some_rows_is_flagged():
    """Without row 2 the last column marks only class 1, and its gradient vanishes far out."""
    y = np.r_[1, 1, 0, Y[3:]]
    assert flagged_rows(js.Logistic(0.0), np.c_[X[:, :2], np.arange(N) < 3], y, "without row 2 ") == [2]


def test_a_vanishing_class_is_flagged_with_its_row():
    assert flagged_rows(js.Logistic(), X, np.arange(N) == N - 1, f"without row {N - 1} ") == [N - 1]
    assert flagged_rows(js.Poisson(), X, 3.0 * (np.arange(N) == 5), "without row 5 ") == [5]


def test_a_vanishing_third_class_is_flagged_and_the_other_refits_stand():
    x, y = np.arange(7.0)[:, None], np.array([0, 0, 0, 1, 1, 1, 2])
    with pytest.warns(RuntimeWarning, match="without row 6 "):
        held_out = js.leave_one_out(js.Logistic(), x, y)
    expected = [sklearn_logistic(1.0)(np.delete(x, k, 0), np.delete(y, k), x[[k]])[0] for k in range(6)]
    np.testing.assert_allclose(held_out, [*expected, [np.nan] * 3], atol=1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_refit_that_lacks_a_class_never_passes_by_rounding(dtype):
    rng = np.random.default_rng(0)
    for draw in range(90):
        # The last class has a contrast of its own, so its place among the classes matters.
        y = (np.array([1, 1, 1, 2, 2, 2, 0]) + draw) % 3
        with pytest.warns(RuntimeWarning, match="without row 6 "):
            held_out = js.leave_one_out(js.Logistic(), rng.normal(size=(7, 1)), y, dtype=dtype)
        assert np.isfinite(held_out[:6]).all() and np.isnan(held_out[6]).all()


def test_negative_counts_are_refused():
    counts = np.where(np.arange(N) == 3, -1.0, COUNTS)
    with pytest.raises(ValueError, match="negative in row 3"):
        js.Poisson().fit(X, counts)
    with pytest.raises(ValueError, match="negative in row 3"):
        js.fit(js.Poisson(), X, counts).check()


def test_bad_arguments_are_refused():
    for name, value in (("alpha", -1.0), ("tol", 0.0), ("max_iter", 0)):
        with pytest.raises(ValueError, match=name):
            js.Logistic(**{name: value})
    with pytest.raises(ValueError, match="one value of y"):
        js.fit(js.Poisson(), X, np.c_[COUNTS, COUNTS])
    huge = jax.ShapeDtypeStruct((10**6, 10**6), np.float32)
    with pytest.raises(MemoryError, match="GB"):
        jax.eval_shape(js.Poisson().fit, huge, jax.ShapeDtypeStruct((10**6,), np.float32))


CANCER_X, CANCER_Y = load_breast_cancer(return_X_y=True)
ROWS = np.arange(len(CANCER_Y))
# All pairs among some rows of great influence, and enough others that the tile is sorted.
PAIRS = np.c_[
    np.array([40, 68, 73, 135, 190, 213, 297])[np.array(np.triu_indices(7, 1))],
    [ROWS, np.roll(ROWS, 1)],
    [ROWS, np.roll(ROWS, 2)],
]


@jax.jit
def _cancer_refits(alpha, X, y, rows, pairs):
    refits = js.Logistic(alpha, classes=2).refits(X, y)
    singles, removal = refits.without_one(rows), refits.removal
    shifts, status, *_ = refits.pair_shifts(singles, *pairs)
    doubles = (removal.full.theta[None] + shifts) @ removal.objective.design.T
    scores = jnp.vstack([refits.fitted(), refits.predict_without(singles, rows, rows), doubles])
    return singles.prediction, scores, status


def cancer_refits(alpha, X):
    """Held-out logits, and all logits of the full fit, of each fit without a row and without each of PAIRS.

    Newton runs in batches here, as it does on a GPU.
    """
    with jax.enable_x64(True), choosing_as_on(False, "jaxstab._learners.removal"):
        held_out, scores, status = map(np.asarray, _cancer_refits(alpha, X, CANCER_Y, ROWS, PAIRS))
    assert not status.any()
    return held_out, scores


def test_weak_regularisation():
    logits = cancer_refits(0.01, standardized(CANCER_X))[0]
    assert np.logaddexp(0, (1 - 2 * CANCER_Y) * logits).mean() == pytest.approx(0.2123, abs=5e-5)


def test_unscaled_columns_in_both_precisions():
    X, y = CANCER_X, CANCER_Y
    held_out, single = cancer_refits(1.0, X)[0], js.leave_one_out(js.Logistic(), X.astype(np.float32), y)
    for k in (0, 40, 135, 213, 297):
        expected = sklearn_logistic(1.0)(np.delete(X, k, 0), np.delete(y, k), X[[k]])[0]
        assert held_out[k] == pytest.approx(expected, abs=1e-6)
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, held_out, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("alpha", [1.0, 0.01])
def test_every_refit_has_a_gradient_below_tol(alpha):
    """The gradient is computed here from the logits alone."""
    X, identity = standardized(CANCER_X), np.eye(len(ROWS))
    scores, design = cancer_refits(alpha, X)[1], np.c_[X, np.ones(len(X))]
    kept = 1 - np.vstack([0 * ROWS, identity, identity[PAIRS].sum(axis=0)])
    coef = scores @ np.linalg.pinv(design).T
    coef[:, -1] = 0
    assert np.abs(((expit(scores) - CANCER_Y) * kept) @ design + alpha * coef).max() < 1e-8


def central_difference(function, point, direction, step=1e-4):
    ahead, behind = (
        function(*(p + s * d for p, d in zip(point, direction, strict=True))) for s in (step, -step)
    )
    return (ahead - behind) / (2 * step)


def test_gradients_of_many_classes_and_more_columns_than_rows(x64):
    """One program checks values against scikit-learn, and gradients under a vmap over alpha."""
    X, y = classification(9, 12, classes=3)
    rng = np.random.default_rng(2)
    mix, fresh = rng.normal(size=(9, 9, 3)), rng.normal(size=12)

    def total(alpha, X):
        learner = js.Logistic(alpha, intercept=False)
        table = js.leave_two_out(learner, X, y)
        return jnp.sum(mix * table) + learner.predict(learner.fit(X, y), fresh)[0], table

    run = jax.jit(jax.vmap(jax.value_and_grad(total, (0, 1), has_aux=True), (0, None)))
    alphas = np.array([1.0, 0.01])
    (_, tables), (in_alpha, in_X) = jax.tree.map(np.asarray, run(alphas, X))
    np.testing.assert_allclose(tables[0], refit_table(sklearn_logistic(1.0, False), X, y), atol=1e-7)

    def values(alphas, X):
        return np.asarray(run(alphas, X)[0][0])

    direction = rng.normal(size=X.shape)
    np.testing.assert_allclose(in_alpha * alphas, central_difference(values, (alphas, X), (alphas, 0)), 1e-3)
    expected = central_difference(values, (alphas, X), (0, direction))
    np.testing.assert_allclose(np.sum(in_X * direction, axis=(1, 2)), expected, 1e-3)


def test_poisson_gradients_in_alpha_x_and_y(x64):
    def total(alpha, X, y):
        return jnp.sum(jnp.log(js.leave_two_out(js.Poisson(alpha), X, y)) ** 2)

    def plain(alpha, X, y):
        return np.sum(np.log(js.leave_two_out(js.Poisson(alpha), X, y)) ** 2)

    point, rng = (0.7, X, COUNTS + 1), np.random.default_rng(3)
    for k, gradient in enumerate(jax.jit(jax.grad(total, (0, 1, 2)))(*point)):
        direction = [rng.normal(size=np.shape(p)) * (k == m) for m, p in enumerate(point)]
        expected = central_difference(plain, point, direction)
        assert np.sum(np.asarray(gradient) * direction[k]) == pytest.approx(expected, rel=1e-4)


def test_gradient_through_vmap_of_a_jitted_fit(x64):
    """With an intercept and no penalty, the fitted means add up to the counts."""

    @jax.jit
    def total(y):
        learner = js.Poisson(0.0)
        return jnp.sum(jax.vmap(learner.predict, (None, 0))(learner.fit(X, y), X))

    gradient = jax.jit(jax.grad(lambda ys: jnp.sum(jax.vmap(total)(ys))))(np.stack([COUNTS, COUNTS + 1]))
    np.testing.assert_allclose(gradient, 1, rtol=1e-6)


def by_column_poisson(alphas):
    """Newton's method in NumPy."""

    def predict(X, y, at):
        design, penalty = np.c_[X, np.ones(len(X))], np.diag(np.r_[alphas, 0])
        coef = np.zeros(len(penalty))
        for _ in range(30):
            mean = np.exp(design @ coef)
            step = np.linalg.solve(design.T * mean @ design + penalty, design.T @ (mean - y) + penalty @ coef)
            coef -= step / max(1, np.abs(step).max())
        return np.exp(at @ coef[:-1] + coef[-1])

    return predict


def test_a_penalty_for_each_column():
    expected = refit_table(by_column_poisson([0, 30, 2]), X, COUNTS)
    np.testing.assert_allclose(js.leave_two_out(js.Poisson([0, 30, 2]), X, COUNTS), expected, rtol=1e-7)
    rare = np.c_[X[:, :2], np.arange(N) == 4]
    with pytest.warns(RuntimeWarning, match="without row 4 "):
        table = js.leave_two_out(js.Poisson([1, 1, 0]), rare, COUNTS + 1)
    assert np.flatnonzero(np.isnan(np.diag(table))).tolist() == [4]


@pytest.mark.parametrize("l1_ratio", [None, pytest.param(0.5, marks=pytest.mark.slow)])
def test_a_penalty_by_name(l1_ratio):
    frame = pd.DataFrame(X, columns=["age", "dose", "noise"])
    named = js.fit(js.Logistic({"age": 0, "noise": 1e12, ...: 0.5}, l1_ratio=l1_ratio), frame, Y)
    # Lengthening a column weakens its penalty.
    plain = js.fit(js.Logistic([0.5] * 3, l1_ratio=l1_ratio), X * [1e9, 1, 0], Y)
    np.testing.assert_allclose(named.outputs(frame), plain.outputs(X * [1e9, 1, 0]), atol=1e-7)


@pytest.mark.slow
def test_penalties_of_more_columns_than_rows_and_their_gradients(x64):
    rng = np.random.default_rng(4)
    X, y, new = rng.normal(size=(7, 17)), COUNTS[:7] + 1, rng.normal(size=(1, 17))
    alphas = np.r_[rng.exponential(size=15), 0, 1e-11]

    def total(alphas, X):
        learner = js.Poisson(alphas)
        found = learner.refits(X, y).without_one(jnp.arange(7)).prediction
        return jnp.sum(found) + learner.predict(learner.fit(X, y), new[0])

    def peer(alphas, X):
        predict = by_column_poisson(alphas)
        held_out = [predict(np.delete(X, k, 0), np.delete(y, k), X[k]) for k in range(7)]
        return np.sum(held_out) + predict(X, y, new[0])

    value, gradients = jax.jit(jax.value_and_grad(total, (0, 1)))(alphas, X)
    assert value == pytest.approx(peer(alphas, X), rel=1e-8)
    for k, gradient in enumerate(gradients):
        direction = [rng.normal(size=np.shape(p)) * (k == m) for m, p in enumerate((alphas, X))]
        expected = central_difference(peer, (alphas, X), direction, 1e-6)
        assert np.sum(gradient * direction[k]) == pytest.approx(expected, rel=1e-5)
