"""Folds and groups as one batch, and fits without a Hessian, against a Newton fit for each set."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import classification, estimate_by_folds, fold_table
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

import jaxstab as js
from jaxstab._contracts.inputs import RowSets, WithOffset
from jaxstab._learners import removal
from jaxstab._runtime.device import cost_of

pytestmark = pytest.mark.usefixtures("x64")

# Programs are cached by shape, so no other test may fit four classes to this one.
N, CLASSES = 67, 4
X, Y = classification(N, 3, classes=CLASSES)
RNG = np.random.default_rng(1)
WEIGHTS = np.where(np.arange(N) == 9, 0, RNG.exponential(size=N))
NEW = RNG.normal(size=(2, 3))
COUNTS = RNG.poisson(np.exp(1 + X[:, 0] / 2)).astype(float)
# The last set is padded.
SETS = np.minimum(np.arange(70).reshape(10, 7), N)


def without_hessian():
    return mock.patch("jaxstab._learners.glm_solver._LARGE_STEP", 0)


def offsets(learner):
    """For the rows and then the new points. Logits are defined only up to a constant, so these sum to 0."""
    drawn = np.random.default_rng(2).normal(size=(N + 2, CLASSES)) / 2
    return drawn - drawn.mean(axis=1, keepdims=True) if learner.classes == CLASSES else drawn[:, 0]


@jax.jit
def real_fits(learner, X, y, weights):
    """For each set: the predictions on its rows and at the new points, or NaN if its fit failed."""
    rows, offset = jnp.vstack([X, NEW]), jnp.asarray(offsets(learner))

    def fit(removed):
        # The new points are rows of weight 0. This shape is thus never traced without a Hessian.
        kept = jnp.pad(weights, (0, 2)).at[removed].set(0)
        model = learner.fit(rows, jnp.pad(y, (0, 2)), kept, offset)
        at = jnp.r_[removed % N, N, N + 1]
        found = jax.vmap(functools.partial(learner.predict, model))(rows[at], offset[at])
        return jnp.where(learner.converged(model), found, jnp.nan)

    return jax.lax.map(fit, SETS)


@jax.jit
def _batch(learner, X, y, weights):
    offset = offsets(learner).astype(X.dtype)
    refits, sets = learner.refits(X, y, weights, offset[:N]), RowSets(jnp.asarray(SETS), N, (4, 7))
    points = refits.read_points(WithOffset(NEW.astype(X.dtype), offset[N:]), sets.sizes)
    found = refits.without(sets, points)
    predictions = jnp.concatenate([found.held_out, found.at(points)], axis=1)
    return jax.vmap(lambda status, each: jnp.where(status == 0, each, jnp.nan))(found.status, predictions)


def batch(learner, X, y, weights):
    with without_hessian():
        return _batch(learner, X, y, weights)


def many(alpha=1.0):
    return js.Logistic(alpha, classes=CLASSES, class_weight="balanced")


def two(alpha=1.0):
    return js.Logistic(alpha, classes=2, class_weight={0: 3.0})


def failed(predictions):
    return np.flatnonzero(np.isnan(predictions).reshape(len(SETS), -1).any(axis=1)).tolist()


@pytest.mark.parametrize("alpha", [100.0, 1.0, 1e-3, 0.0])
@pytest.mark.parametrize(("make", "y"), [(many, Y), (two, Y % 2), (js.Poisson, COUNTS)])
def test_sets_match_real_fits(make, y, alpha):
    expected = real_fits(make(alpha), X, y, WEIGHTS)
    assert not failed(expected)
    np.testing.assert_allclose(batch(make(alpha), X, y, WEIGHTS), expected, rtol=1e-6, atol=1e-6)


def test_the_batch_needs_no_rescue_on_ordinary_data():
    """With three classes here, the Hessian of the full fit steers it."""
    learner, y = js.Logistic(classes=3), Y % 3
    with mock.patch.object(removal.Removal, "rescue", lambda self, removed, *found: found):
        found = jax.jit(lambda X: learner.refits(X, y).without(RowSets.of(SETS[:9], N)))(X)
    assert not found.status.any()
    for rows, held_out in zip(SETS, found.held_out, strict=False):
        peer = LogisticRegression(solver="newton-cholesky", tol=1e-10)
        peer.fit(np.delete(X, rows, 0), np.delete(y, rows))
        np.testing.assert_allclose(held_out, peer.decision_function(X[rows]), atol=1e-7)


def test_float32_is_within_its_tolerance():
    found = batch(many(np.float32(1)), np.float32(X), Y, np.float32(WEIGHTS))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, real_fits(many(), X, Y, WEIGHTS), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(("make", "y"), [(many, Y), (two, Y % 2), (js.Poisson, COUNTS + 1)])
def test_a_column_that_only_the_removed_rows_use_does_not_leak(make, y):
    """Without a penalty nothing moves its coefficient from that of the full fit, which saw those rows."""
    rare = np.c_[X[:, :2], np.isin(np.arange(N), SETS[2])]
    y = np.r_[y[:14], np.arange(7) % (y.max() + 1), y[21:]].astype(y.dtype)
    assert failed(batch(make(0.0), rare, y, WEIGHTS)) == [2]
    for alpha in (1.0, 1e-4):
        expected = real_fits(make(alpha), rare, y, WEIGHTS)
        assert not failed(expected)
        np.testing.assert_allclose(batch(make(alpha), rare, y, WEIGHTS), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("make", "rest"), [(many, Y % 3), (two, 0 * Y), (js.Poisson, 0 * COUNTS)])
def test_a_set_that_holds_a_whole_class_is_flagged(make, rest):
    y = np.where(np.isin(np.arange(N), SETS[3]), rest.max() + 1, rest)
    found = batch(make(1.0), X, y, WEIGHTS)
    assert failed(found) == [3]
    np.testing.assert_allclose(found, real_fits(make(1.0), X, y, WEIGHTS), rtol=1e-6, atol=1e-6)


def test_separable_classes_are_flagged_without_a_hessian():
    apart = X + 20 * np.eye(CLASSES)[Y, :3]
    assert failed(batch(many(0.0), apart, Y, WEIGHTS)) == list(range(10))
    # One column marks only class 0, once the first set is out.
    y = np.r_[1, 2, 3, Y[3:]]
    marked = np.c_[X[:, :2], (np.arange(N) < 3) | ((y == 0) & (np.arange(N) > 40))]
    assert failed(batch(many(0.0), marked, y, WEIGHTS)) == [0]


@pytest.mark.parametrize(("make", "y"), [(many, Y), (js.Poisson, COUNTS)])
def test_gradients_under_vmap(make, y):
    mix = np.random.default_rng(3).normal(size=real_fits(make(1.0), X, y, WEIGHTS).shape)

    def total(refit, alpha, X, weights):
        return jnp.sum(mix * refit(make(alpha), X, y, weights))

    alphas, weights = np.array([1.0, 0.1]), WEIGHTS + 0.1
    gradients = jax.jit(jax.vmap(jax.grad(functools.partial(total, batch), (0, 1, 2)), (0, None, None)))
    point, rng = (0.1, X, weights), np.random.default_rng(4)
    for k, gradient in enumerate(gradients(alphas, X, weights)):
        steps = [1e-5 * rng.normal(size=np.shape(p)) * (k == m) for m, p in enumerate(point)]
        ahead, behind = (
            total(real_fits, *(p + sign * step for p, step in zip(point, steps, strict=True)))
            for sign in (1, -1)
        )
        assert np.sum(gradient[1] * steps[k]) == pytest.approx(float(ahead - behind) / 2, rel=1e-4)


def peer(X, y, at):
    return LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X, y).decision_function(at)


def test_public_calls_without_a_hessian_and_with_more_columns_than_rows():
    X, y = classification(23, 26, classes=CLASSES)
    with without_hessian():
        result = js.assess(js.Logistic(), X, y, loss=js.losses.Log(), folds=10)
        by_rows = js.leave_one_out(js.Logistic(), X, y)
    folds = result.stability.pairs.fold_of
    losses = -log_softmax(fold_table(peer, X, y, folds), axis=-1)[:, np.arange(23), y]
    np.testing.assert_allclose(
        (result.estimate, result.standard_error), estimate_by_folds(losses, folds), 1e-5
    )
    expected = [peer(np.delete(X, k, 0), np.delete(y, k), X[[k]])[0] for k in range(23)]
    np.testing.assert_allclose(by_rows, expected, atol=1e-6)


def test_a_large_problem_holds_no_hessian_and_is_too_dear_for_rows():
    """From shapes alone. The Hessian's own factors would take 4 GB."""
    learner = js.Logistic(np.float32(1), classes=10)
    X, y = jax.ShapeDtypeStruct((20_000, 768), np.float32), jax.ShapeDtypeStruct((20_000,), np.int32)
    refits = jax.eval_shape(learner.refits, X, y)
    assert max(leaf.size for leaf in jax.tree.leaves(refits)) == 20_000 * 769
    assert cost_of(learner.fit, X, y).bytes < 2e9
    assert refits.refit_cost(1).pair_flops > 1e10
    assert 10 <= refits.refit_cost(4_000).pair_tile <= 45
