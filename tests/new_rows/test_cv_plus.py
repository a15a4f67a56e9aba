"""CV+ against its definition, and its proved coverage."""

import jax
import numpy as np
import pytest
from reference import classification, regression, ridge_predictor

import jaxstab as js

pytestmark = pytest.mark.usefixtures("x64")

N = 43
(X, Y), NEW = regression(N, 3), regression(5, 3, seed=1)[0]
FOLDS = np.arange(N) // 2 % 4
RIDGE = ridge_predictor(1.0)


def votes(folds):
    """Each row's lower and upper vote at the new points."""
    fits = [RIDGE(X[folds != k], Y[folds != k], np.vstack([X, NEW])) for k in range(folds.max() + 1)]
    predictions = np.array(fits)[folds]
    errors = np.abs(Y - predictions[np.arange(N), np.arange(N)])[:, None]
    return predictions[:, N:] - errors, predictions[:, N:] + errors


def test_limits_are_order_statistics_of_the_folds_models():
    band = js.predict_interval(js.Ridge(), X, Y, NEW, delta=0.1, folds=FOLDS)
    lower, upper = (np.sort(each, axis=0) for each in votes(FOLDS))
    np.testing.assert_allclose((band.lower, band.upper), (lower[3], upper[-4]))
    assert band.proved_coverage == pytest.approx(1 - 2 * (3.4 + 4) / (N + 4))
    assert (band.folds, band.fits, band.key) == (4, 5, None)
    assert "4-fold CV+" in repr(band) and "(assumed)" in repr(band)


def test_whole_groups_vote_with_their_largest_error():
    groups = np.arange(N) // 2
    band = js.predict_interval(
        js.Ridge(), X, Y, NEW, delta=0.1, folds=FOLDS, groups=groups, whole_groups=True
    )
    upper = np.maximum.reduceat(votes(FOLDS)[1], np.arange(0, N, 2))
    np.testing.assert_allclose(band.upper, np.sort(upper, axis=0)[-2])


def test_folds_are_dealt_by_a_fresh_key_that_repeats_the_call():
    def band(y=Y, **options):
        return js.predict_interval(js.Ridge(), X, y, NEW, delta=0.4, folds=4, proved=True, **options)

    first = band()
    assert (first.guarantee, first.proved_coverage) == ("proved", pytest.approx(0.6))
    assert band(key=first.key) == first and band().key != first.key
    np.testing.assert_allclose(jax.jit(lambda y: band(y, key=first.key).upper)(Y), first.upper)
    with pytest.raises(ValueError, match="Pass key="):
        jax.jit(band)(Y)


class Mean(js.extend.HostLearner):
    def fit(self, X, y):
        return y.mean()

    def predict(self, model, X):
        return np.full(len(X), model)


def test_sorted_rows_are_covered_as_proved():
    rng, covered = np.random.default_rng(0), []
    for key in range(30):
        y, new = np.sort(rng.exponential(size=1000)), rng.exponential(size=200)
        band = js.predict_interval(Mean(), y[:, None], y, [[0.0]], delta=0.2, proved=True, key=key)
        covered.append(np.mean((band.lower <= new) & (new <= band.upper)))
    assert (band.folds, band.fits) == (10, 11)
    assert 0.88 < np.mean(covered) < 0.93


def test_sets_by_folds_hold_the_labels_that_the_votes_keep():
    inputs, labels = classification(N, 3, classes=3)
    found = js.predict_set(js.RidgeClassifier(), inputs, labels, NEW, delta=0.2, folds=FOLDS)
    targets = np.where(labels[:, None] == np.arange(3), 1.0, -1)
    scores = np.array(
        [RIDGE(inputs[k != FOLDS], targets[k != FOLDS], np.vstack([inputs, NEW])) for k in range(4)]
    )
    behind = np.stack([np.delete(scores, c, axis=2).max(axis=2) - scores[..., c] for c in range(3)], axis=2)[
        FOLDS
    ]
    own = behind[np.arange(N), np.arange(N), labels]
    assert np.array_equal(found.contains, np.sum(own[:, None, None] >= behind[:, N:], axis=0) >= 8)
