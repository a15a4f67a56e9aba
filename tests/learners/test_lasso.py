"""Lasso, elastic net and L1 logistic regression, against scikit-learn's refits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import classification, regression
from sklearn import linear_model

import jaxstab as js
from jaxstab.extend import RowSets

# The wide table has more columns than a refit's screen holds.
TALL, WIDE = (24, 8), (20, 300)
PAIRS = np.array([(0, 1), (2, 19), (7, 3), (11, 12), (5, 18), (0, 9)], np.int32)

pytestmark = pytest.mark.usefixtures("x64")


@jax.jit
def probe(learner, X, y, weights):
    """Without each pair: the predictions on it, the status, and whether the solver was not needed."""
    refits = learner.refits(X, y, weights)
    _, optimal = refits.downdate.without(PAIRS, anywhere=False)
    return *refits.without(RowSets.of(PAIRS, refits.n))[:2], optimal, refits.model


def sample(shape, kind="plain", seed=0):
    rng = np.random.default_rng(seed)
    X, weights = rng.normal(size=shape), np.ones(shape[0])
    if kind == "correlated":
        X = 0.3 * X + rng.normal(size=(len(X), 1))
    if kind == "dependent":
        X[:, 3], X[:, 4], X[:, 5], X[:, 6] = X[:, 0], -X[:, 1], 7, 0
    y = X[:, :3] @ [2, -1, 1] + 0.5 * rng.normal(size=len(X))
    if kind == "units":
        X = X * 10 ** rng.uniform(-1, 1, shape[1]) + 30
    if kind == "weights":
        weights = rng.uniform(0.2, 3, len(X)) * (np.arange(len(X)) != 7)
    return X.astype(np.float32).astype(float), y, weights


def largest_penalty(X, y):
    return float(np.abs((X - X.mean(axis=0)).T @ y).max())


def peer(learner, X, y, weights):
    model = linear_model.ElasticNet(
        learner.alpha / weights.sum(), l1_ratio=learner.l1_ratio, tol=1e-13, max_iter=10**5
    )
    return model.fit(X, y, sample_weight=weights)


def peer_pairs(learner, X, y, weights):
    return np.array(
        [peer(learner, *(np.delete(a, p, 0) for a in (X, y, weights))).predict(X[p]) for p in PAIRS]
    )


@pytest.mark.parametrize("kind", ["plain", "correlated", "dependent", "units", "weights"])
@pytest.mark.parametrize(("shape", "dtype", "atol"), [(TALL, np.float32, 1e-4), (WIDE, np.float64, 1e-8)])
def test_refits_equal_scikit_learns(shape, dtype, atol, kind):
    followed = []
    for seed, (share, l1_ratio) in enumerate([(0.3, 1.0), (0.03, 1.0), (0.2, 0.5), (0.3, 0.02), (2, 1.0)]):
        data = sample(shape, kind, seed)
        learner = js.ElasticNet(share * largest_penalty(*data[:2]), l1_ratio)
        predictions, status, optimal, model = probe(learner, *(a.astype(dtype) for a in data))
        assert predictions.dtype == dtype and not status.any()
        np.testing.assert_allclose(predictions, peer_pairs(learner, *data), atol=atol)
        if kind != "dependent":
            np.testing.assert_array_equal(model.coef == 0, peer(learner, *data).coef_ == 0)
        followed.append(optimal)
    # Were the path wrong, the solver would hide it.
    assert np.mean(followed) > (0.85 if shape == TALL else 0.55)


def test_a_tie_among_the_kept_rows_learns_nothing_from_the_removed_one():
    X, y, weights = sample(WIDE)
    X[1:, 5], X[0, 5] = X[1:, 0], X[0, 0] + 3
    learner = js.ElasticNet(0.3 * largest_penalty(X, y), 1.0)
    low, high = (probe(learner, X, np.r_[first, y[1:]], weights)[0][0] for first in (-8, 8))
    np.testing.assert_allclose(low, high, atol=1e-7)
    merged = np.c_[(X[:, 0] + X[:, 5]) / 2, X[:, 1:5], X[:, 6:]]
    np.testing.assert_allclose(low, peer_pairs(learner, merged, y, weights)[0], atol=1e-6)


def test_a_fit_that_cannot_be_shown_optimal_is_flagged():
    X, y, weights = sample(WIDE)
    assert probe(js.ElasticNet(1e-13, 1.0), X, y, weights)[1].all()
    assert probe(jax.tree.map(jnp.negative, js.ElasticNet(1.0, 1.0)), X, y, weights)[1].all()


def test_the_gradient_in_the_penalty_is_that_of_scikit_learns_refits():
    data, mixture = sample(TALL, "dependent"), np.random.default_rng(0).normal(size=PAIRS.shape)
    learner = js.ElasticNet(4.0, 0.7)
    slopes = jax.jit(jax.grad(lambda learner: jnp.sum(mixture * probe(learner, *data)[0])))(learner)
    for name in ("alpha", "l1_ratio"):
        up, down = (
            peer_pairs(learner.replace(**{name: getattr(learner, name) + h}), *data) for h in (1e-6, -1e-6)
        )
        np.testing.assert_allclose(getattr(slopes, name), np.sum(mixture * (up - down)) / 2e-6, rtol=1e-5)


def saga(learner, X, y, weights, at):
    model = linear_model.LogisticRegression(
        C=1 / learner.alpha,
        l1_ratio=learner.l1_ratio,
        solver="saga",
        tol=1e-12,
        max_iter=10**5,
        random_state=0,
    )
    if getattr(model, "penalty", None) == "l2":  # before scikit-learn 1.8
        model.set_params(penalty="elasticnet")
    return model.fit(X, y, sample_weight=weights).decision_function(at)


@jax.jit
def logistic_pairs(learner, X, y, weights):
    return learner.refits(X, y, weights).without(RowSets.of(PAIRS[:2], len(X)))[:2]


@pytest.mark.parametrize(("d", "classes"), [(70, 2), pytest.param(4, 3, marks=pytest.mark.slow)])
def test_logistic_refits_equal_scikit_learns(d, classes):
    X, y = classification(20, d, classes)
    X[:, 0] += y
    weights = np.linspace(0.5, 2, len(X))
    for l1_ratio in (1.0, 0.4):
        learner = js.Logistic(1.5, l1_ratio=l1_ratio, classes=classes)
        logits, status = logistic_pairs(learner, X, y, weights)
        expected = [saga(learner, *(np.delete(a, p, 0) for a in (X, y, weights)), X[p]) for p in PAIRS[:2]]
        np.testing.assert_allclose(logits, expected, atol=1e-7)
        assert not status.any()
    alone = np.where(np.arange(len(y)) == 0, 0, np.maximum(y, 1))
    assert (logistic_pairs(learner, X, alone, weights)[1] != 0).tolist() == [True, False]


def test_several_outputs_without_an_intercept():
    X, y = regression(*TALL, outputs=2)
    expected = linear_model.Lasso(3 / len(X), fit_intercept=False, tol=1e-13).fit(X, y)
    model = jax.jit(js.Lasso(3.0, intercept=False).fit)(X, y)
    np.testing.assert_allclose(model.coef, expected.coef_.T, atol=1e-10)
    assert not model.intercept.any() and model.status == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: js.Lasso(0.0), "alpha must be finite and positive"),
        (lambda: js.ElasticNet(1, 1.5), "from 0 to 1"),
        (lambda: js.Logistic(l1_ratio=-0.1), "from 0 to 1"),
        (
            lambda: js.proved_constants(js.Logistic(l1_ratio=1.0), n=9, loss=js.losses.Log()),
            "Leave l1_ratio out",
        ),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "data"),
    [
        (js.Lasso(2.0), regression(*TALL)),
        (js.ElasticNet(1.0, 0.7), regression(14, 30)),
        (js.Logistic(0.5, l1_ratio=0.8, class_weight="balanced"), classification(18, 4, 3)),
    ],
)
def test_the_contract(learner, data):
    report = js.check_learner(learner, *data)
    assert set(report.outcomes) == {"passed"}, report


@pytest.mark.slow
def test_equal_columns_share_their_coefficient_at_new_points_too():
    X, y, _ = sample(TALL, "dependent")
    learner, new = js.Lasso(2.0), np.random.default_rng(1).normal(size=(3, X.shape[1]))

    @jax.jit
    def at_new(X, y):
        refits = learner.refits(X, y)
        points = refits.read_points(new, (2,))
        return refits.without(js.extend.RowSets.of(PAIRS, len(X)), points).at(points)

    merged = np.c_[(new[:, 0] + new[:, 3]) / 2, (new[:, 1] - new[:, 4]) / 2, new[:, 2], new[:, 7]]
    for pair, found in zip(PAIRS, at_new(X, y), strict=True):
        kept = np.delete(X[:, [0, 1, 2, 7]], pair, 0), np.delete(y, pair), np.ones(len(y) - 2)
        np.testing.assert_allclose(found, peer(js.ElasticNet(2.0, 1.0), *kept).predict(merged), atol=1e-6)
