"""Every fast path's predictions at new points, against independent refits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import classification, regression, ridge_predictor
from sklearn import kernel_ridge, linear_model, neighbors, svm

import jaxstab as js
from jaxstab._contracts.inputs import WithOffset
from jaxstab._contracts.learner import refits_of

N = 14
X, Y = regression(N + 5, 2)
WIDE, CLASS = classification(N + 5, 16, classes=3)
BINARY, COUNTS = (Y > 0).astype(np.int32), np.round(np.exp(Y / 2))
SETS = {
    "rows": (np.arange(N)[:, None], (1,)),
    "pairs": (np.array([[0, 5], [3, 1], [13, 2]]), (2,)),
    "groups": (np.array([[0, N, 5, N], [3, 1, 9, 4], [N, 13, 2, N]]), (2, 4)),
}
slow = pytest.mark.slow


def fitted_by(estimator, method="predict"):
    return lambda X, y, at: getattr(estimator.fit(X, y), method)(at)


def really(learner):
    return lambda X, y, at: js.fit(learner, X, y).outputs(at)


def one_against_rest(X, y, at):
    return ridge_predictor(1.0)(X, np.where(y[:, None] == np.arange(3), 1.0, -1), at)


LOGISTIC = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
POISSON = linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12)
BOOSTING, NETWORK = js.AdaBoost(3, classes=2), js.MLP(3, steps=6)
CASES = {
    "ridge": (js.Ridge(), X, Y, ridge_predictor(1.0)),
    "wide ridge": (js.RidgeClassifier(classes=3), WIDE, CLASS, one_against_rest),
    "kernel": (
        js.KernelRidge(kernel=js.kernels.RBF(1.0)),
        X,
        Y,
        fitted_by(kernel_ridge.KernelRidge(kernel="rbf", gamma=0.5)),
    ),
    "wide logistic": (js.Logistic(classes=3), WIDE, CLASS, fitted_by(LOGISTIC, "decision_function")),
    "poisson": (js.Poisson(0.0), X, COUNTS, fitted_by(POISSON)),
    "neighbours": (js.KNNRegressor(3), X, Y, fitted_by(neighbors.KNeighborsRegressor(3))),
    "svm": (js.SVM(classes=2), X, BINARY, fitted_by(svm.SVC(kernel="linear", tol=1e-9), "decision_function")),
    "boosting": (BOOSTING, X, BINARY, really(BOOSTING)),
    "network": (NETWORK, X, Y, really(NETWORK)),
}
QUICK = {"wide ridge groups", "kernel rows", "wide logistic rows", "neighbours groups", "svm groups"}


def predicted(learner, X, y, new, removed, counts, **metadata):
    refits = refits_of(learner, X, y, metadata)
    points = refits.read_points(new, counts)
    fitted, found = points.fitted, refits.without(js.extend.RowSets(removed, N, counts), points)
    forms = [found.after, None if found.change is None else fitted[None] + found.change]
    return fitted, found.held_out, found.status, [form for form in forms if form is not None]


def assert_refitted(found, removed, predict):
    """`predict(kept)` gives the predictions on the N rows and then at the new points."""
    fitted, held_out, status, forms = jax.device_get(found)
    np.testing.assert_allclose(fitted, predict(np.arange(N))[N:], atol=2e-6)
    assert not np.any(status) and forms
    for t, rows in enumerate(removed):
        expected = predict(np.setdiff1d(np.arange(N), rows))
        np.testing.assert_allclose(held_out[t][rows < N], expected[rows[rows < N]], atol=2e-6)
        for form in forms:
            np.testing.assert_allclose(form[t], expected[N:], atol=2e-6)


@pytest.mark.parametrize(
    ("name", "sets"),
    [pytest.param(n, s, marks=() if f"{n} {s}" in QUICK else slow) for n in CASES for s in SETS],
)
def test_a_fast_path_equals_refits_at_new_points(name, sets, x64):
    (learner, X, y, reference), (removed, counts) = CASES[name], SETS[sets]
    found = jax.jit(predicted, static_argnums=5)(
        learner, X[:N], y[:N], X[N:], removed.astype(np.int32), counts
    )
    assert_refitted(found, removed, lambda kept: reference(X[kept], y[kept], X))


WEIGHTS, OFFSET = np.where(np.arange(N) == 4, 0, np.exp(np.sin(np.arange(N)))), np.cos(np.arange(N + 5.0))
WEIGHTED = {
    "ridge": (js.Ridge(), X, Y),
    "wide ridge": (js.RidgeClassifier(classes=3, class_weight={0: 3.0}), WIDE, CLASS),
    "kernel": (js.KernelRidge(intercept=True), X, Y),
    "poisson": (js.Poisson(), X, COUNTS),
    "wide logistic": (js.Logistic(classes=2, class_weight="balanced"), WIDE, BINARY),
}


@slow
@pytest.mark.parametrize("name", WEIGHTED)
def test_with_weights_and_offsets_so_do_values_and_gradients(name, x64):
    learner, X, y = WEIGHTED[name]
    removed = SETS["pairs"][0].astype(np.int32)
    metadata = {"weights": WEIGHTS, **({"offset": OFFSET[:N]} if "offset" in learner.fit_metadata else {})}

    def total(X, learner, y, removed, metadata):
        new = WithOffset(X[N:], OFFSET[N:]) if "offset" in metadata else X[N:]
        found = predicted(learner, X[:N], y[:N], new, removed, (2,), **metadata)
        return jnp.sum(jnp.sin(found[3][-1])) + jnp.sum(jnp.sin(found[0])), found

    real = type("Real", (type(learner),), {"refits": js.Learner.refits})
    real = real(**{name: getattr(learner, name) for name in learner._field_names if name[0] != "_"})
    ours, theirs = (
        jax.jit(jax.grad(total, has_aux=True))(X, each, y, removed, metadata) for each in (learner, real)
    )
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-6)
    for found, expected in zip(
        [*ours[1][:3], ours[1][3][-1]], [*theirs[1][:3], theirs[1][3][0]], strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-7)


class MeanRefits(js.Refits):
    def without(self, removed, at=None):
        width = self.learner.width or removed.is_row.sum(axis=1)
        total = self.y.sum() - jnp.sum(self.y[removed.indices], axis=1, where=removed.is_row)
        return self.predictions_of(total / jnp.asarray(self.n - width, total.dtype), removed, at)


class Mean(js.Learner):
    width: int = 0

    def fit(self, X, y):
        return y.mean()

    def predict(self, model, x):
        return model

    def refits(self, X, y):
        return MeanRefits(self, X, y)


class StaleRefits(MeanRefits):
    def without(self, removed, at=None):
        found = super().without(removed, at)
        return found if at is None else found._replace(after=jnp.broadcast_to(at.fitted, found.after.shape))


class Stale(Mean):
    """Right on the rows left out, but at new points its refits are the full fit."""

    def refits(self, X, y):
        return StaleRefits(self, X, y)


def test_check_learner_tests_a_fast_path_at_new_points():
    assert js.check_learner(Mean(), X, Y, checks="predictor")["predictor"] == "passed"
    for learner, wrong in ((Mean(width=1), "held_out"), (Stale(), "after")):
        with pytest.raises(js.ResultError, match=f"{wrong} differs from real refits"):
            js.check_learner(learner, X, Y, checks="predictor").check()
