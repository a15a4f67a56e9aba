"""select over a grid: ridge's shared factorisation, and many candidates through anchors."""

import jax
import numpy as np
import pytest
from reference import SlowRidge, Smoother, classification, names, refit_table, regression, ridge_predictor

import jaxstab as js
from jaxstab._engine import stack as anchors
from jaxstab._selection import select as selecting
from jaxstab._selection.simultaneous import Errors, simultaneous, simultaneous_through_anchors

SQUARED = js.losses.Squared()
ALPHAS = np.array([0.0, 1e-3, 1.0, 1e4])
X, Y = regression(12, 3)
WIDE = regression(12, 20)[0]
COLLINEAR = np.c_[X[:, :2], X[:, 0] + 1e-5 * X[:, 2]]
DEPENDENT = np.c_[X[:, :2], X[:, 0] - X[:, 1]]


@jax.jit
def tables(learners, shared, X, y):
    """For each candidate: the table of `refit_table`, and whether each entry was flagged."""

    def table(learner):
        refits, rows = learner.refits_in_grid(shared, X, y), np.arange(len(X))
        singles = refits.without_one(rows)
        doubles = refits.without_block(singles, rows, rows)
        return singles.prediction[None] + doubles.on_j, doubles.status | singles.status[None]

    return jax.vmap(table)(learners)


@pytest.mark.parametrize(
    ("inputs", "y", "intercept", "tolerance"),
    [
        pytest.param(X, Y, True, 1e-12, id="plain"),
        pytest.param(X * [1e-4, 1e5, 1], Y, True, 1e-9, id="badly-scaled"),
        pytest.param(X + 1e6, Y, True, 1e-8, id="offset"),
        pytest.param(COLLINEAR, Y, True, 1e-8, id="ill-conditioned"),
        pytest.param(X, np.c_[Y, X[:, 0] ** 2], False, 1e-12, id="no-intercept-two-outputs"),
        pytest.param(WIDE, Y, True, 1e-11, id="wide"),
        pytest.param(WIDE, Y, False, 1e-11, id="wide-no-intercept"),
        pytest.param(np.float32(X * [1e-2, 1e3, 1]), np.float32(Y), True, 2e-5, id="float32"),
    ],
)
def test_one_factorisation_gives_every_penaltys_refits(x64, inputs, y, intercept, tolerance):
    learners = js.Ridge(ALPHAS.astype(inputs.dtype), intercept)
    shared = learners.prepare_grid(inputs, y)
    assert shared is not None
    for alpha, table, status in zip(ALPHAS, *tables(learners, shared, inputs, y), strict=True):
        real = refit_table(ridge_predictor(alpha, intercept), np.float64(inputs), np.float64(y))
        assert table.dtype == inputs.dtype and not status.any()
        np.testing.assert_allclose(table, real, rtol=0, atol=tolerance * np.abs(real).max())


def assert_equals_assess(result, X, y, members, rtol=1e-8, **options):
    for k in members:
        alone = js.assess(result.candidates[k], X, y, delta=result.candidate_delta, **options)
        ours = [result.estimates[k], result.lowers[k], result.uppers[k]]
        np.testing.assert_allclose(
            ours, [alone.estimate if alone.ok else np.inf, alone.lower, alone.upper], rtol=rtol
        )


@pytest.mark.parametrize(
    ("inputs", "shares", "failed"),
    [
        pytest.param(DEPENDENT, False, 0, id="dependent"),
        pytest.param(np.c_[X[:, :2], X[:, 0] + 1e-12 * X[:, 2]], False, 1, id="beyond-precision"),
        pytest.param(np.c_[X[:, :2], np.arange(12) == 4], True, 1, id="leverage-one"),
    ],
)
def test_hard_columns_are_treated_as_ridge_treats_them(inputs, shares, failed):
    assert (js.Ridge(ALPHAS).prepare_grid(inputs, Y) is not None) == shares
    result = js.select(js.Ridge(ALPHAS), inputs, Y, loss=SQUARED)
    assert np.isinf(result.uppers).sum() == failed
    assert_equals_assess(result, inputs, Y, range(4), loss=SQUARED)


def test_a_classifier_with_groups_shares_it_too():
    inputs, y = classification(12, 3, classes=3)
    options = {"loss": js.losses.Hinge(), "groups": np.arange(12) // 2}
    result = js.select(js.RidgeClassifier(ALPHAS), inputs, y, **options)
    assert_equals_assess(result, inputs, y, range(4), **options)


def test_a_subclass_with_its_own_fit_or_refits_shares_nothing():
    class Doubled(js.Ridge):
        def refits(self, X, y):
            return js.Ridge(2 * self.alpha).refits(X, y)

    assert SlowRidge(ALPHAS).prepare_grid(X, Y) is None and Doubled(ALPHAS).prepare_grid(X, Y) is None


def test_gradients_survive_repeated_singular_values_and_the_fallback(x64):
    orthogonal = np.linalg.qr(X - X.mean(axis=0))[0]

    def total(alphas, inputs):
        return js.select(js.Ridge(alphas), inputs, Y, loss=SQUARED).estimates.sum()

    def real_total(alphas, inputs):
        def held_out(alpha, i):
            rest = np.delete(inputs, i, axis=0), np.delete(Y, i)
            return (ridge_predictor(alpha)(*rest, inputs[i]) - Y[i]) ** 2

        return sum(held_out(alpha, i) for alpha in alphas for i in range(12)) / 12

    alphas, samples = np.array([0.0, 0.5, 3.0]), np.stack([orthogonal, DEPENDENT])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total, (0, 1)), (None, 0)))(alphas, samples)
    along = np.array([0, 1.0, -2.0]), np.random.default_rng(1).normal(size=(12, 12)) @ samples
    for k, inputs in enumerate(samples):
        ahead, behind = (real_total(alphas + h * along[0], inputs + h * along[1][k]) for h in (1e-6, -1e-6))
        assert values[k] == pytest.approx(real_total(alphas, inputs), rel=1e-10)
        slope = slopes[0][k] @ along[0] + np.vdot(slopes[1][k], along[1][k])
        assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


def test_anchors_agree_with_the_treatment_of_every_two_candidates(monkeypatch):
    inputs, y = regression(60, 4)
    candidates = [js.Ridge(alpha) for alpha in np.geomspace(1e-2, 1e4, 140)]
    candidates.insert(50, Smoother(1.0))
    chosen = []

    def recorded(*arguments):
        chosen.append(anchors.choose_anchors(*arguments))
        return chosen[-1]

    monkeypatch.setattr(selecting, "choose_anchors", recorded)
    ours = js.select(candidates, inputs, y, loss=SQUARED, pairs=900, tile=400)
    monkeypatch.setattr(anchors, "_FEW", 1000)
    full = js.select(candidates, inputs, y, loss=SQUARED, pairs=900, tile=400)
    assert len(chosen[0].index) < 32 and chosen[1] is None
    np.testing.assert_array_equal(ours.estimates, full.estimates)
    assert ours.candidate_delta == pytest.approx(full.candidate_delta, rel=0.2)
    assert 20 < full.contenders.sum() < 120 and np.sum(ours.contenders != full.contenders) <= 2
    assert_equals_assess(ours, inputs, y, (0, 51, 140), loss=SQUARED, pairs=ours.pairs)


@pytest.mark.parametrize("least", [1, 0.01])
def test_a_failed_anchor_costs_the_others_nothing(least):
    inputs, y = regression(60, 4)
    inputs[:, 3] = np.isin(np.arange(60), [4, 9])  # without both rows, least squares is undetermined
    result = js.select(js.Ridge(np.r_[0, np.geomspace(least, 1e4, 139)]), inputs, y, loss=SQUARED)
    assert "candidate-failed" in names(result) and np.flatnonzero(np.isinf(result.uppers)) == [0]
    assert result.candidate_delta > 0.015 and result.contenders[0] and not result.contenders[-1]


def test_what_anchors_miss_is_measured(monkeypatch):
    inputs, y = regression(12, 3)
    alphas, seen = np.geomspace(0.1, 100, 4), []
    weights = np.array([[1, 0], [0.6, 0.4], [0.3, 0.5], [0, 1]])

    def recorded(*arguments):
        seen.extend(arguments)
        return simultaneous_through_anchors(*arguments)

    monkeypatch.setattr(selecting, "choose_anchors", lambda *_: anchors.Anchors(np.array([0, 3]), weights))
    monkeypatch.setattr(selecting, "simultaneous_through_anchors", recorded)
    js.select(js.Ridge(alphas), inputs, y, loss=SQUARED)
    losses = np.array([(refit_table(ridge_predictor(alpha), inputs, y) - y) ** 2 for alpha in alphas])
    D = losses - losses.diagonal(axis1=1, axis2=2)[:, None]
    missed = D - np.tensordot(weights, D[[0, 3]], 1)
    np.testing.assert_allclose(seen[1].cross, np.einsum("aij,bji->ab", D[[0, 3]], D[[0, 3]]) / 132)
    np.testing.assert_allclose(seen[4], np.sum((missed + missed.mT) ** 2, axis=(1, 2)) / 4 / 132, atol=1e-20)


@pytest.mark.parametrize("noise", [0.0, 0.02, 3.0])
def test_poor_anchors_cost_width_and_not_coverage(x64, noise):
    rng, count, n, delta = np.random.default_rng(0), 60, 400, np.float64(0.05)
    angles = np.linspace(0, np.pi / 2, count)
    weights, index = np.c_[np.cos(angles), np.sin(angles)], np.array([0, count - 1])
    losses = weights @ rng.normal(size=(2, n))
    losses[1:-1] += noise * rng.normal(size=(count - 2, n))
    estimates, none = 0.3 * angles**2, np.zeros((count, count))
    errors = Errors.of(losses, 0 * losses, none, None)
    each, contenders = simultaneous(estimates, errors, n, delta, np.arange(len(estimates)))
    ours, our_contenders = simultaneous_through_anchors(
        estimates, errors._replace(cross=none[:2, :2]), index, weights, none[0], n, delta
    )
    if noise == 0:
        assert ours == pytest.approx(each, rel=0.2) and np.sum(our_contenders != contenders) <= 1
    else:
        assert delta / count <= ours <= each and np.all(our_contenders >= contenders)


def test_unrelated_candidates_get_no_anchors():
    rng = np.random.default_rng(0)
    assert anchors.choose_anchors(rng.normal(size=(200, 300)), zero_one=False) is None
    assert anchors.choose_anchors(rng.normal(size=(200, 20)), zero_one=False) is None
