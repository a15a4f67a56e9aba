import jax
import numpy as np
import pytest
from reference import choosing_as_on, classification, refit_table
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.ensemble import AdaBoostClassifier

import jaxstab as js
from jaxstab._learners import adaboost
from jaxstab._runtime.compilation import cached_jit

# Few distinct values, so that splits tie all the time.
TIED_X = np.random.default_rng(0).integers(0, 4, size=(12, 3)).astype(float)
TIED_Y = np.array([0, 1, 2, 0, 1, 0, 1, 1, 0, 0, 1, 0])
SMALL = js.AdaBoost(rounds=6, classes=3)


def margins(X, y, at):
    return np.asarray(fitted_margins(X, y, at)[0])


@pytest.mark.parametrize(("load", "rate"), [(load_breast_cancer, 1.0), (load_wine, 0.5)])
def test_margins_on_real_tables_are_scikit_learns(load, rate):
    X, y = load(return_X_y=True)
    X = X.astype(np.float32).astype(float)
    peer = AdaBoostClassifier(n_estimators=30, learning_rate=rate, random_state=0).fit(X[::2], y[::2])
    ours = js.fit(js.AdaBoost(30, rate), X[::2], y[::2])
    np.testing.assert_allclose(ours.model.vote, peer.estimator_weights_, rtol=1e-9)
    np.testing.assert_allclose(ours.outputs(X[::2]), peer.decision_function(X[::2]), atol=1e-9)
    assert np.mean(ours.predict(X[1::2]) == y[1::2]) > 0.9


@cached_jit
def fitted_margins(X, y, at):
    model = SMALL.fit(X, y)
    return jax.vmap(SMALL.predict, (None, 0))(model, at), model


def test_fast_path_equals_real_refits_with_ties_and_a_vanishing_class():
    i, j = np.triu_indices(12, 1)

    @cached_jit
    def fast(X, y):
        refits, rows = SMALL.refits(X, y), np.arange(12)
        singles = refits.without_one(rows)
        return (
            singles.prediction,
            refits.predict_without(singles, rows, rows),
            refits.without_two(singles, i, j),
        )

    held_out, everywhere, doubles = fast(TIED_X, TIED_Y)
    real = refit_table(lambda X, y, at: margins(X, y, at[[0, -1]])[: len(at)], TIED_X, TIED_Y)
    np.testing.assert_allclose([doubles.on_j, doubles.on_i], [real[i, j], real[j, i]], atol=1e-5)
    np.testing.assert_allclose(held_out, real.diagonal().T, atol=1e-5)
    for row in range(12):
        expected = margins(np.delete(TIED_X, row, 0), np.delete(TIED_Y, row), TIED_X[[0, 7]])
        np.testing.assert_allclose(everywhere[row, ::7], expected, atol=1e-5)


def test_the_order_of_the_rows_is_irrelevant():
    expected = margins(TIED_X[:10], TIED_Y[:10], TIED_X[:2])
    for order in np.random.default_rng(0).permuted(np.tile(np.arange(10), (20, 1)), axis=1):
        np.testing.assert_array_equal(margins(TIED_X[order], TIED_Y[order], TIED_X[:2]), expected)


def test_the_accelerator_search_finds_the_same_stumps_and_weight_zero_removes_a_row():
    expected = fitted_margins(TIED_X[:10], TIED_Y[:10], TIED_X[:2])[1]
    with choosing_as_on(jax.default_backend() != "cpu", adaboost.__name__):
        found = cached_jit(SMALL.fit_weighted)(TIED_X, TIED_Y, 1.0 * (np.arange(12) < 10))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, expected)


def test_a_perfect_stump_ends_boosting_and_constant_columns_give_constant_stumps():
    X = np.tile(np.arange(10.0)[:, None], 3)
    perfect = fitted_margins(X, 1 * (X[:, 0] > 3), X[:2])[1]
    assert (perfect.feature[0], perfect.threshold[0], perfect.vote.tolist()) == (0, 3.5, [1, 0, 0, 0, 0, 0])
    # No column varies, so only the commonest class is worth a vote.
    scores, constant = fitted_margins(0 * X, np.arange(10) % 3, X[:2])
    np.testing.assert_allclose(constant.vote[0], np.log(2 * 0.4 / 0.6), rtol=1e-5)
    assert constant.below.tolist() == constant.above.tolist()
    assert np.argmax(scores, axis=1).tolist() == [0, 0]


def test_gradient_in_the_learning_rate_matches_differences(x64):
    X, y = classification(40, 3)

    @cached_jit
    @jax.value_and_grad
    def margin(rate):
        learner = js.AdaBoost(5, rate)
        return learner.predict(learner.fit(X, y), X[0])

    slope = (margin(0.7 + 1e-6)[0] - margin(0.7 - 1e-6)[0]) / 2e-6
    assert abs(slope) > 1e-3
    np.testing.assert_allclose(margin(0.7)[1], slope, rtol=1e-5)


def test_bad_hyperparameters_are_named():
    with pytest.raises(ValueError, match="rounds must be a positive integer"):
        js.AdaBoost(rounds=0)
    with pytest.raises(ValueError, match="learning_rate must be finite and positive"):
        js.AdaBoost(learning_rate=-1)
    negative = jax.tree.map(lambda rate: -rate, SMALL)
    assert not negative.input_flags(TIED_X, TIED_Y).ok
