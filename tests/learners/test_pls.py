"""Partial least squares, against scikit-learn's refits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import regression, ridge_predictor
from sklearn.cross_decomposition import PLSRegression

import jaxstab as js

TALL, WIDE = (24, 5), (14, 40)
PAIRS = np.array([(0, 1), (2, 13), (7, 3), (11, 12)], np.int32)

pytestmark = pytest.mark.usefixtures("x64")


@jax.jit
def probe(learner, X, y, weights):
    """Without each pair: the predictions on it, the status, and whether no fit from the start was needed."""
    refits = learner.refits(X, y, weights)
    rotated = jax.vmap(lambda pair: refits.rotation.fit_without(pair, learner.components)[1])(PAIRS)
    return *refits.without(js.extend.RowSets.of(PAIRS, refits.n))[:2], rotated


def nipals(components):
    peer = PLSRegression(components, scale=False, tol=1e-24, max_iter=10**4)
    return lambda X, y, at: peer.fit(X, y).predict(at)


def peer_pairs(predict, X, y, counts):
    kept = (np.repeat(np.arange(len(X)), counts * ~np.isin(np.arange(len(X)), pair)) for pair in PAIRS)
    return np.array([predict(X[rows], y[rows], X[pair]) for rows, pair in zip(kept, PAIRS, strict=True)])


@pytest.mark.parametrize("kind", ["plain", "dependent", "weights", "outlier"])
@pytest.mark.parametrize(
    ("shape", "outputs", "components", "dtype", "tolerance"),
    [(TALL, None, 3, np.float32, 1e-4), (WIDE, 3, 6, np.float64, 1e-9)],
)
def test_refits_equal_scikit_learns(shape, outputs, components, dtype, tolerance, kind):
    X, y = regression(*shape, outputs=outputs)
    counts = np.arange(len(X)) % 4 if kind == "weights" else np.ones(len(X), int)
    if kind == "dependent":
        X[:, 3], X[:, 4] = X[:, 0], 7
    if kind == "outlier":
        X[0, 1] = 1e3
    predictions, status, rotated = probe(js.PLS(components), *(a.astype(dtype) for a in (X, y, counts)))
    assert predictions.dtype == dtype and not status.any()
    expected = peer_pairs(nipals(components), X, y, counts)
    np.testing.assert_allclose(predictions, expected, atol=tolerance, rtol=tolerance)
    assert rotated.tolist() == [kind != "outlier", True, True, True]


def test_components_that_do_not_exist_add_nothing():
    X, y = (a.astype(np.float32) for a in regression(*TALL))
    X[:, 2], X[:, 3], X[:, 4] = X[:, 0], X[:, 0] - X[:, 1], 1
    ones = np.ones(len(X), int)
    predictions, status, _ = probe(js.PLS(3), X, y, ones.astype(np.float32))
    expected = peer_pairs(ridge_predictor(0), X[:, :2].astype(float), y, ones)
    np.testing.assert_allclose(predictions, expected, atol=1e-5)
    constant, also, _ = probe(js.PLS(3), X, 0 * y + 3, ones.astype(np.float32))
    assert np.all(constant == 3) and not status.any() and not also.any()


def test_the_gradient_in_the_data_is_that_of_scikit_learns_refits():
    (X, y), ones = regression(*WIDE, outputs=3), np.ones(WIDE[0], int)
    turn = np.random.default_rng(1).normal(size=X.shape)
    slope = jax.jit(jax.grad(lambda X: jnp.sum(probe(js.PLS(6), X, y, 1.0 * ones)[0])))(X)
    up, down = (peer_pairs(nipals(6), X + h * turn, y, ones).sum() for h in (1e-5, -1e-5))
    np.testing.assert_allclose(np.sum(slope * turn), (up - down) / 2e-5, rtol=1e-5)


@pytest.mark.parametrize("components", [0, 1.5, True])
def test_bad_components_are_refused(components):
    with pytest.raises(ValueError, match="positive integer"):
        js.PLS(components)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "outputs"), [(TALL, None), (WIDE, 2)])
def test_the_contract(shape, outputs):
    assert set(js.check_learner(js.PLS(3), *regression(*shape, outputs=outputs)).outcomes) == {"passed"}
