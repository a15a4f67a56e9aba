"""Folds against real refits in plain loops, and the choice between folds and rows."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import (
    classification,
    count_compilations,
    estimate_by_folds,
    fold_table,
    regression,
    ridge_predictor,
)
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit

import jaxstab as js
from jaxstab._results.moments import Pairs

pytestmark = pytest.mark.usefixtures("x64")

# Ten does not divide it, so folds differ in size.
N = 43
X, Y = regression(N, 3)
LABELS = classification(N, 3, classes=3)[1]
GROUPS = np.repeat(np.arange(23), [1, 2, 3] * 6 + [1, 1, 1, 2, 2])
WEIGHTS = np.random.default_rng(1).exponential(size=N)
SQUARED = js.losses.Squared()
# The size of each sample that `Counting` was fitted to.
FITTED = []


def squared_losses(predict, folds):
    return (fold_table(predict, X, Y, folds) - Y) ** 2


def assert_matches(result, losses, folds, **data):
    assert result.ok, result.findings
    np.testing.assert_allclose(
        (result.estimate, result.standard_error), estimate_by_folds(losses, folds, **data), rtol=1e-7
    )


class PlainRidge(js.Learner):
    """`js.Ridge()` by real refits, which take little to trace and compile. The model is (x̄, ȳ, coef)."""

    def fit(self, X, y):
        centred = X - X.mean(axis=0, keepdims=True)
        return X.mean(axis=0), y.mean(), jnp.linalg.solve(centred.T @ centred + jnp.eye(3), centred.T @ y)

    def predict(self, model, x):
        return (x - model[0]) @ model[2] + model[1]


class Counting(js.extend.HostLearner):
    def fit(self, X, y):
        FITTED.append(len(y))
        return y.mean()

    def predict(self, model, X):
        return np.full(len(X), model)


@pytest.mark.parametrize(
    "learner", [js.Ridge(), PlainRidge(), js.from_sklearn(Ridge())], ids=["closed", "real", "host"]
)
def test_an_assessment_is_that_of_real_refits(learner):
    result = js.assess(learner, X, Y, loss=SQUARED, folds=10)
    folds = result.stability.pairs.fold_of
    assert_matches(result, squared_losses(ridge_predictor(1.0), folds), folds)
    assert (result.folds, result.fits) == (10, 56)
    assert sorted(np.bincount(folds)) == [4] * 7 + [5] * 3
    assert "43 rows, 10 folds, 56 fits" in repr(result)


@pytest.mark.parametrize(
    "learner",
    [
        js.Lasso(0.1),
        js.PLS(2),
        js.KNNRegressor(3),
        js.KernelRidge(),
        js.Pipeline(js.SelectBest(2), js.Ridge()),
    ],
    ids=repr,
)
def test_fast_paths_give_the_losses_of_real_fits(learner):
    result = js.assess(learner, X[:40], Y[:40], loss=SQUARED, folds=10)
    folds = result.stability.pairs.fold_of
    table = fold_table(lambda X, y, at: js.fit(learner, X, y).predict(at), X[:40], Y[:40], folds)
    assert_matches(result, (table - Y[:40]) ** 2, folds)


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["rows", "groups"])
def test_weights_and_groups(groups):
    result = js.assess(js.Ridge(), X, Y, loss=SQUARED, folds=10, groups=groups, weights=WEIGHTS)
    folds = result.stability.pairs.fold_of[np.arange(N) if groups is None else groups]

    def predict(X, y, at):
        return Ridge().fit(X[:, :3], y, sample_weight=X[:, 3]).predict(at[:, :3])

    losses = (fold_table(predict, np.c_[X, WEIGHTS], Y, folds) - Y) ** 2
    assert_matches(result, losses, folds, weights=WEIGHTS, groups=groups)


def test_a_weight_of_zero_is_a_dropped_row():
    weights = np.where(np.arange(N) % 14 == 1, 0, WEIGHTS)
    kept = weights > 0
    masked = js.assess(js.Ridge(), X, Y, loss=SQUARED, folds=10, weights=weights)
    dropped = js.assess(js.Ridge(), X[kept], Y[kept], loss=SQUARED, folds=10, weights=weights[kept])
    np.testing.assert_allclose((masked.lower, masked.upper), (dropped.lower, dropped.upper))


class MeanOfGroups(js.Learner):
    fit_metadata = ("groups",)

    def fit(self, X, y, groups):
        totals, counts = (jax.ops.segment_sum(v, groups.codes, groups.count) for v in (y, jnp.ones_like(y)))
        return jnp.mean(totals / counts)

    def predict(self, model, x):
        return model


def test_a_fit_that_asks_for_groups_gets_exactly_those_kept():
    result = js.assess(MeanOfGroups(), X, Y, loss=SQUARED, folds=10, groups=GROUPS)
    folds = result.stability.pairs.fold_of[GROUPS]

    def predict(groups, y, at):
        return np.full(len(at), np.mean([y[groups == g].mean() for g in set(groups)]))

    assert_matches(result, (fold_table(predict, GROUPS, Y, folds) - Y) ** 2, folds, groups=GROUPS)
    assert np.ptp(np.bincount(folds)) <= 1


def test_classes_are_stratified():
    result = js.assess(js.RidgeClassifier(), X, LABELS, loss=js.losses.Hinge(), folds=10)
    folds = result.stability.pairs.fold_of
    for label in range(3):
        assert np.ptp(np.bincount(folds[label == LABELS], minlength=10)) <= 1


def test_a_comparison_and_a_selection_share_the_folds():
    comparison = js.compare(js.Ridge(), js.Ridge(30.0), X, Y, loss=SQUARED, folds=10)
    folds = comparison.stability.pairs.fold_of
    first, second = (squared_losses(ridge_predictor(alpha), folds) for alpha in (1.0, 30.0))
    assert_matches(comparison, first - second, folds)
    assert comparison.fits == 112

    selection = js.select(js.Ridge(), X, Y, grid={"alpha": [1.0, 30.0]}, loss=SQUARED, folds=10)
    alone = js.assess(js.Ridge(30.0), X, Y, loss=SQUARED, folds=10, delta=selection.candidate_delta)
    np.testing.assert_allclose((selection.lowers[1], selection.uppers[1]), (alone.lower, alone.upper))
    assert 0.025 < selection.candidate_delta < 0.05
    assert selection.contenders.tolist() == [True, comparison.p_value > 0.05]


def test_each_step_of_a_path_is_an_assessment():
    line = js.GradientLearner(lambda key, x: 0 * x, jnp.dot, SQUARED, learning_rate=0.1, steps=6)
    path = js.training_path(line, X, Y, loss=SQUARED, steps=[2, 6], folds=10)
    last = js.assess(line, X, Y, loss=SQUARED, folds=10)
    np.testing.assert_allclose((path.lower[-1], path.upper[-1]), (last.lower, last.upper))
    assert "10 folds, 56 fits" in repr(path)


def test_jit_vmap_and_grad_see_the_same_folds():
    def upper(alpha, labels):
        learner = js.RidgeClassifier(alpha, classes=3)
        return js.assess(learner, X, labels, loss=js.losses.Hinge(), folds=10).upper

    both = np.stack([LABELS, LABELS[::-1]])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(upper), (None, 0)))(1.0, both)
    np.testing.assert_allclose(values, [upper(1.0, labels) for labels in both])
    np.testing.assert_allclose(
        slopes[0], (upper(1 + 1e-6, LABELS) - upper(1 - 1e-6, LABELS)) / 2e-6, rtol=1e-5
    )


def test_other_folds_compile_nothing():
    first = js.assess(PlainRidge(), X, Y, loss=SQUARED, folds=10)
    with count_compilations() as compiled:
        second = js.assess(PlainRidge(), X, Y, loss=SQUARED, folds=10, key=1)
    assert compiled == [] and first.estimate != second.estimate


def test_the_users_own_folds():
    labels = np.array(list("abcdefghij"))[np.arange(N) % 10]
    result = js.assess(js.Ridge(), X, Y, loss=SQUARED, folds=labels)
    assert_matches(result, squared_losses(ridge_predictor(1.0), np.arange(N) % 10), np.arange(N) % 10)
    assert js.assess(js.Ridge(), X, Y, loss=SQUARED, pairs=result.stability.pairs) == result

    split = js.assess(js.Ridge(), X, Y, loss=SQUARED, folds=KFold(10)).stability.pairs.fold_of
    assert split.tolist() == np.repeat(np.arange(10), [5] * 3 + [4] * 7).tolist()
    assert js.assess(js.Ridge(), X, Y, loss=SQUARED, folds=GroupKFold(10), groups=GROUPS).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 5}, "At least 10 folds.*covers too seldom"),
        ({"folds": KFold(5)}, "At least 10 folds"),
        ({"folds": 44}, "44 folds need as many rows"),
        ({"folds": "site"}, 'frame\\["fold"\\]'),
        ({"folds": True}, "folds must be"),
        ({"folds": 10.5}, "folds must be"),
        ({"folds": np.arange(12)}, "folds has 12 entries"),
        ({"folds": ShuffleSplit(10)}, "does not test each row once"),
        ({"folds": TimeSeriesSplit(10)}, "does not test each row once"),
        ({"folds": np.arange(N) % 10, "groups": GROUPS}, "split a group"),
        ({"folds": 10, "pairs": "all"}, "Give one of them"),
        ({"pairs": "some"}, "pairs must be"),
        ({"pairs": Pairs(7)}, "planned for n = 7"),
    ],
)
def test_a_bad_request_is_refused_before_any_fit(options, message):
    FITTED.clear()
    with pytest.raises(ValueError, match=message):
        js.assess(Counting(), X, Y, loss=SQUARED, **options)
    assert FITTED == []


def test_folds_under_another_index_are_refused():
    labels = pd.Series(np.arange(N) % 10)[::-1]
    with pytest.raises(ValueError, match="X and folds have different indexes"):
        js.assess(js.Ridge(), pd.DataFrame(X), Y, loss=SQUARED, folds=labels)


def test_what_needs_rows_says_how_to_get_them():
    result = js.assess(js.Ridge(), X, Y, loss=SQUARED, folds=10)
    with pytest.raises(ValueError, match="folds=None"):
        result.stability.beta(2)
    with pytest.raises(ValueError, match="folds=None"):
        js.bounds.EfronStein()(result, delta=0.05)
    with pytest.raises(KeyError, match="folds=None"):
        result.intervals["efron_stein"]
    with pytest.raises(ValueError, match="leaves out rows"):
        js.stability(js.Ridge(), X, Y, loss=SQUARED, pairs=result.stability.pairs)


def test_a_learner_outside_jax_gets_a_thousand_fits():
    for n, folds in ((44, None), (45, 10)):
        result = js.assess(Counting(), *regression(n, 1), loss=SQUARED)
        assert result.folds == folds and result.fits <= 1000
    FITTED.clear()
    js.assess(Counting(), *regression(500, 1), loss=SQUARED)
    assert sorted(FITTED) == [400] * 45 + [450] * 10 + [500]


def test_a_jax_learner_is_judged_by_its_trace():
    def folds(learner, n=N, **options):
        def assess(X, y):
            return js.assess(learner, X, y, loss=SQUARED, **options)

        return jax.eval_shape(
            assess, jax.ShapeDtypeStruct((n, 3), float), jax.ShapeDtypeStruct((n,), float)
        ).folds

    assert folds(PlainRidge()) is None
    assert folds(PlainRidge(), 50_000) == 10
    assert folds(PlainRidge(), 50_000, pairs=100) is None
    assert folds(js.Ridge(), 10**6) is None


def test_a_failed_fold_names_its_rows():
    class Fragile(PlainRidge):
        def converged(self, model):
            return model[0][0] > 1

    marked = X.copy()
    marked[7, 0] = 1000
    result = js.assess(Fragile(), marked, Y, loss=SQUARED, folds=np.arange(N) % 10)
    assert not result.ok and result.upper == np.inf
    assert result.findings[0].rows == (7, 17, 27, 37)
    assert "rows 7, 17, 27, 37" in repr(result.stability)


def test_a_result_is_stored_whole():
    result = js.assess(js.Ridge(), X, Y, loss=SQUARED, folds=10)
    for copy in (pickle.loads(pickle.dumps(result)), js.from_dict(json.loads(json.dumps(result.to_dict())))):
        assert copy == result and repr(copy) == repr(result)


ALPHAS = [0.1, 3.0, 100.0]


@pytest.mark.parametrize("learner", [js.Ridge(), js.from_sklearn(Ridge())], ids=["jax", "host"])
@pytest.mark.parametrize("groups", [None, GROUPS], ids=["rows", "groups"])
def test_tuning_by_folds(learner, groups):
    model = js.fit(js.Tuned(learner, grid={"alpha": ALPHAS}, folds=10), X, Y, groups=groups).model
    by_rows = js.fit(js.Tuned(learner, grid={"alpha": ALPHAS}, folds=None), X, Y, groups=groups).model
    assert model.index == np.argmin(model.estimates)
    assert not np.allclose(model.estimates, by_rows.estimates, rtol=1e-6)
    np.testing.assert_allclose(model.estimates, by_rows.estimates, rtol=0.1)
    if groups is None:
        expected = [js.assess(js.Ridge(alpha), X, Y, loss=SQUARED, folds=10).estimate for alpha in ALPHAS]
        np.testing.assert_allclose(model.estimates, expected)


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["rows", "groups"])
def test_masked_refits_of_a_tuner_are_its_real_fits(groups):
    tuned = js.Tuned(js.Ridge(), grid={"alpha": np.geomspace(0.1, 30, 12)}, folds=3)
    result = js.assess(tuned, X, Y, loss=SQUARED, folds=10, groups=groups)
    units = np.arange(N) if groups is None else groups
    left = result.stability.pairs.fold_of[units] == 0
    fitted = js.fit(tuned, X[~left], Y[~left], groups=None if groups is None else groups[~left])
    errors = np.bincount(units[left], (fitted.predict(X[left]) - Y[left]) ** 2)
    own = np.unique(units[left])
    np.testing.assert_allclose(result.stability.losses[own], errors[own] / np.bincount(units)[own])
