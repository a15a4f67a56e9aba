import jax
import numpy as np
import pytest
from reference import (
    SlowRidge,
    assert_moments_match,
    classification,
    names,
    refit_table,
    regression,
    ridge_predictor,
)
from sklearn import linear_model

import jaxstab as js
from jaxstab._data.problem import prepare
from jaxstab._engine.candidates import candidate_of
from jaxstab._engine.job import Options
from jaxstab._engine.plans import Tile

SQUARED = js.losses.Squared()


@pytest.mark.parametrize(
    ("n", "d", "outputs", "intercept"),
    [(20, 3, None, True), (20, 3, 2, False), (12, 30, 2, True), (12, 30, None, False)],
)
def test_fast_path_equals_refits_entry_by_entry(n, d, outputs, intercept):
    for seed, alpha in enumerate([0.0, 0.3, 50.0]):
        X, y = regression(n, d, seed, outputs)
        table, learner = refit_table(ridge_predictor(alpha, intercept), X, y), js.Ridge(alpha, intercept)
        np.testing.assert_allclose(js.leave_two_out(learner, X, y), table, rtol=1e-9, atol=1e-10)
        losses = ((table - y) ** 2).reshape(n, n, -1).sum(axis=2)
        assert_moments_match(js.stability(learner, X, y, loss=SQUARED), losses)


def test_overriding_fit_drops_the_fast_path():
    class Shrunk(js.Ridge):
        def fit(self, X, y):
            return super().fit(X, y / 2)

    X, y = regression(20, 3)
    np.testing.assert_allclose(js.leave_one_out(Shrunk(), X, y), js.leave_one_out(js.Ridge(), X, y) / 2)


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (js.losses.Absolute(), np.abs),
        (js.losses.Squared(clip=1.5), lambda error: np.minimum(error**2, 1.5)),
        (lambda prediction, y: (prediction - y) ** 4, lambda error: error**4),
    ],
)
def test_fast_path_serves_any_loss(loss, reference):
    X, y = regression(20, 3)
    table = reference(refit_table(ridge_predictor(1.0), X, y) - y)
    assert_moments_match(js.stability(js.Ridge(), X, y, loss=loss, orders=(1.5, 3, 16)), table)


@pytest.mark.parametrize("classes", [2, 3])
def test_classifier_agrees_with_scikit_learn(classes):
    X, y = classification(15, 3, classes)
    table = refit_table(
        lambda X, y, at: linear_model.RidgeClassifier(2.0).fit(X, y).decision_function(at), X, y
    )
    np.testing.assert_allclose(js.leave_two_out(js.RidgeClassifier(2.0), X, y), table, atol=1e-10)
    predicted = table > 0 if classes == 2 else table.argmax(axis=2)
    s = js.stability(js.RidgeClassifier(2.0), X, y, loss=js.losses.ZeroOne())
    assert_moments_match(s, 1.0 * (predicted != y))


@pytest.mark.parametrize("d", [3, 30])
def test_fit_agrees_with_scikit_learn(d):
    X, y = regression(20, d)
    fitted, reference = js.fit(js.Ridge(0.7), X, y), linear_model.Ridge(0.7).fit(X, y)
    np.testing.assert_allclose(fitted.model.coef, reference.coef_, rtol=1e-9)
    np.testing.assert_allclose(fitted.model.intercept, reference.intercept_, rtol=1e-9)
    np.testing.assert_allclose(fitted.predict(X + 1), reference.predict(X + 1), rtol=1e-9)


def test_float32_changes_keep_their_digits_at_100000_rows():
    n, d = 100_000, 8
    X, y = (values.astype(np.float32) for values in regression(n, d))
    i, j = np.random.default_rng(1).choice(n, (2, 500), replace=False)
    with jax.default_matmul_precision("highest"):
        changes = (
            candidate_of(prepare(js.Ridge(), X, y, SQUARED), Options()).changes(Tile(i, j, i != j)).values[0]
        )
    assert changes.dtype == np.float32

    # Real refits in float64, each solving its own normal equations.
    A, y = np.c_[X.astype(float), np.ones(n)], y.astype(float)
    gram, moment = A.T @ A + np.diag([1.0] * d + [0]), A.T @ y

    def loss_without(rows, scored):
        coef = np.linalg.solve(gram - A[rows].T @ A[rows], moment - A[rows].T @ y[rows])
        return (A[scored] @ coef - y[scored]) ** 2

    exact = np.array([loss_without([a, b], b) - loss_without([b], b) for a, b in zip(i, j, strict=True)])
    assert np.linalg.norm(changes - exact) < 1e-5 * np.linalg.norm(exact)


def test_collinear_and_constant_columns_change_nothing_in_least_squares():
    X, y = regression(20, 3)
    wide = np.c_[X[:, 0] + X[:, 1], X, np.full(20, 0.1)]
    expected = js.leave_one_out(js.Ridge(0.0), X, y)
    for learner in (js.Ridge(0.0), SlowRidge(0.0)):
        np.testing.assert_allclose(js.leave_one_out(learner, wide, y), expected, rtol=1e-8)


@pytest.mark.parametrize(("dtype", "accuracy"), [(np.float64, 1e-6), (np.float32, 1e-2)])
def test_nearly_dependent_columns_are_right_or_flagged(dtype, accuracy):
    rng, flagged = np.random.default_rng(0), []
    for gap in [0.0] * 8 + [1e-11, 1e-8, 1e-4, 1e-2] * 4:
        X, y = regression(40, 4, rng.integers(1000))
        X = np.c_[X, np.eye(3)[np.arange(40) % 3]]
        near = X[:, :2] @ rng.normal(size=2) + gap * y
        wide = (np.c_[near, X][:, rng.permutation(8)] + rng.normal(size=8) * 3).astype(dtype)
        s = js.stability(
            js.Ridge(0.0), wide, (y + np.arange(40) % 2).astype(dtype), loss=SQUARED, dtype=dtype
        )
        # What rounding has erased from the column is not expected back.
        basis = np.c_[X, y] if gap > 10 * np.finfo(dtype).eps else X
        expected = js.stability(js.Ridge(0.0), basis, y + np.arange(40) % 2, loss=SQUARED).estimate
        assert s.ok or 0 < gap < 1e-2
        assert not s.ok or s.estimate == pytest.approx(expected, rel=accuracy)
        flagged.append(not s.ok)
    assert any(flagged)


def test_a_pair_that_alone_uses_a_column_is_named():
    X, y = regression(20, 3)
    X[:, 2] = np.isin(np.arange(20), [4, 11])
    s = js.stability(js.Ridge(0.0), X, y, loss=SQUARED)
    assert names(s, fails=True) == {"undetermined"}
    assert s.findings[0].rows == (4, 11)
    assert np.isnan(s.beta(2))


def test_a_negative_penalty_raises_or_is_flagged():
    with pytest.raises(ValueError, match="alpha"):
        js.Ridge(-1.0)
    X, y = regression(20, 3)
    assert "bad-hyperparameter" in names(
        jax.jit(lambda a: js.stability(js.Ridge(a), X, y, loss=SQUARED))(-0.1)
    )
